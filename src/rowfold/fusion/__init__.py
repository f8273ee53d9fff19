"""`rowfold.fuse`: runs a function on stand-ins, and then runs what it did as one program."""
