"""Operations and their derivatives, described once for every layer above."""
