"""Plain code for the twins, as expressions between semicolons.

`x` and `y` have shape (3, 4), `w` (4,) and `c` (2, 3, 4). `m` is a mask like `x`, `i` holds ids of
shape (2, 2) and `j` negative ones too. `k` is a float and `n` the int 2. Capitals are not arguments.
"""


def cases(text):
    return [case.strip() for case in text.replace("\n", ";").split(";") if case.strip()]


def each(pattern, names):
    return [pattern.replace("@", name) for name in names.split()]


UNARY = """abs ceil conj cos deg2rad exp exp2 expm1 floor isfinite isinf isnan isneginf isposinf log
    log10 log1p log2 logical_not negative rad2deg round sign sin sqrt square tan tanh trunc real"""
BINARY = """add subtract multiply divide true_divide floor_divide remainder pow less less_equal
    greater greater_equal not_equal maximum minimum fmax fmin hypot logaddexp logical_and
    logical_or logical_xor"""
BITS = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
OPERATORS = [
    *each("x @ y", "+ - * / // % ** < <= > >= == != & | ^"),
    *each("k @ x", "+ - / ** <"),
    *each("x @ n", "* // % ** << >>"),
    *each("W @ x", "+ - * / // % ** < == &"),
    *cases("""-x; +x; abs(x); ~x; x ** 2; x ** 0.5; x ** -0.5; x ** 3.0; x * m; x + i[0, 0]; x * True
        x * np.float32(2); np.float64(2) * x; x * y.sum(); x * 2j; (1 + 1j) - x; x == 0.1; x == 1j"""),
]
INDEXING = cases("""
    x[1]; x[-1, n]; x[:, None, ::2]; c[..., 1:]; c[None, 0, ..., -1]; x[5:]; x[:n]; x[()]; x[...]
    x[i]; x[j]; w[j]; c[:, j]; c[..., j]; x[j, 1]; c[None, :, i, 1:]; x[[0, -1]]; x[i[0, 0]]
    x[I]; (x * x)[j]
""")

NUMPY = {
    "elementwise": [
        *each(
            "np.@(x)", f"{UNARY} absolute fabs rint fix positive invert conjugate degrees radians"
        ),
        *each("np.@(x, y)", f"{BINARY} equal power mod {BITS} left_shift right_shift"),
        *each("np.@(x, k)", "maximum hypot power greater"),
        *cases("""np.imag(x); np.reciprocal(x * 1.0); np.around(x); np.maximum(W, x)
            np.add(x, [1, 2, 3, 4]); np.clip(x, 0, 1); np.clip(x, None, k); np.clip(x, min=y)
            np.clip(x, a_min=0, a_max=w); np.where(m, x, y); np.where(x, 1, k)
            np.where(m, x, 0); np.where(m, True, False); np.where(M, W, x); np.nan_to_num(x)
            np.nan_to_num(x, nan=k, posinf=9); np.zeros_like(x); np.ones_like(x, bool)
            np.full_like(x, k); np.full_like(x, n, dtype=np.float16); np.copy(x)
            np.astype(x, np.float64); special.expit(x); special.erf(x); special.xlogy(x, y)
            divmod(x, y)"""),
    ],
    "methods": cases("""
        x.astype(np.float32); x.astype("float16"); x.astype(bool); x.astype(y.dtype, copy=False)
        x.copy(); x.clip(0, 1); x.clip(max=k); x.round(); x.conj(); x.real; x.imag; x.size
        x.itemsize; x.nbytes; x.ndim; x.shape; len(x); x.sum(); x.sum(1, keepdims=True)
        x.sum(axis=1, where=m); x.mean(1); x.prod(1); x.max(1); x.min(1); x.var(1)
        x.std(1, ddof=1); x.argmax(1); x.argmin(1); x.any(1); x.all(1); x.cumsum(1)
        x.cumprod(1); x.reshape(-1); x.reshape(2, 6); x.reshape((n, -1)); x.T; c.mT
        c.transpose(); c.transpose(1, 0, 2); c.swapaxes(0, -1); x.flatten(); x.T.ravel()
        x[None].squeeze(); x.repeat(2, 1); x.take(i, axis=1)
    """),
    "reductions": [
        *each(
            "np.@(x, 1)",
            """sum nansum mean nanmean prod nanprod max min amax amin nanmax nanmin argmax argmin any
            all count_nonzero var std nanvar nanstd ptp average cumsum cumprod""",
        ),
        *each(
            "np.@.reduce(x.T)",
            "add multiply maximum minimum fmax fmin logaddexp logical_or logical_and",
        ),
        *each("np.@.accumulate(x, 1)", "add multiply maximum minimum logaddexp"),
        *cases("""np.sum(c, (0, -1)); np.sum(x, ()); np.sum(x, 1, np.float64)
            np.mean(x, 1, dtype=np.float32); np.argmax(x); np.cumsum(x)
            np.var(x, 1, correction=1); np.sum(x[0, 0]); np.add.reduce(x, None)
            np.cumulative_sum(x, axis=1, include_initial=True); np.cumulative_prod(w)
            np.average(x, 1, weights=W)
            np.average(x, axis=0, weights=abs(y) + 1, keepdims=True); np.linalg.norm(x)
            np.linalg.norm(x, axis=1); np.linalg.norm(x, 1, 1, True); np.linalg.norm(x, "fro")
            np.linalg.vector_norm(x, axis=1, ord=np.inf); np.vecdot(x, y)
            np.linalg.vecdot(x.T, w, axis=0)"""),
    ],
    "shapes": cases("""
        np.reshape(x, (4, 3)); np.expand_dims(x, (0, -1)); np.squeeze(x[:1], 0); np.ravel(x)
        np.transpose(c, (2, 0, 1)); np.permute_dims(c, (0, 2, 1)); np.matrix_transpose(c)
        np.moveaxis(c, 0, -1); np.swapaxes(c, 0, 1); np.broadcast_to(w, (3, 4)); np.flip(x)
        np.flip(x, -1); np.split(x, 2, axis=1); np.split(x, [1, 7], 1); np.array_split(x, 2)
        np.unstack(x); np.concatenate([x, m], 1); np.concat((x, Y))
        np.concatenate([x, w], None); np.concatenate([[0], w]); np.stack([x, y], -1)
        np.roll(x, 1, 1); np.roll(x, -n); np.roll(x, (1, 5), (0, 1)); np.repeat(x, n)
        np.tile(w, (2, 2)); np.diff(x); np.diff(x, 2, 0); np.take(x, j); np.shape(x); np.ndim(x)
        np.size(x, 1); np.result_type(x, 1.0); np.iscomplexobj(x); np.isrealobj(x)
    """),
}

TORCH = {
    "elementwise": [
        *each(
            "torch.@(x)",
            f"{UNARY} absolute neg rsqrt reciprocal sigmoid erf frac fix relu bitwise_not",
        ),
        *each("torch.@(x, y)", f"{BINARY} sub mul div lt le gt ge eq ne xlogy {BITS}"),
        *each(
            "F.@(x)",
            """relu relu6 elu celu selu gelu silu mish softplus softsign logsigmoid leaky_relu
            hardtanh hardsigmoid hardswish sigmoid tanh""",
        ),
        *each("torch.special.@(x)", "expit erf exp2 expm1 log1p"),
        *cases("""torch.special.xlogy(x, y); torch.imag(x * 1j); torch.conj_physical(x)
            torch.pow(2, x); F.gelu(x, approximate="tanh"); F.softplus(x, 2, 1)
            F.softplus(x, beta=k); F.leaky_relu(x, k); F.elu(x, 2.0); F.hardtanh(x, 0.0, k)
            F.relu(x + 1, inplace=True); F.dropout(x, 0.1, training=False)
            torch.add(x, y, alpha=n); torch.sub(x, other=1, alpha=2)
            torch.div(x, 3, rounding_mode="trunc"); torch.div(x, 3, rounding_mode="floor")
            torch.clamp(x, 0, 1); torch.clip(x, max=k); torch.clamp(x, y, w)
            torch.where(m, x, y); torch.where(m, k, 0); torch.max(x, y); torch.min(x, other=W)
            torch.nan_to_num(x); torch.lerp(x, y, k); torch.addcmul(x, y, w, value=n)
            torch.addcdiv(x, y, w); torch.clone(x); torch.zeros_like(x)
            torch.ones_like(x, dtype=torch.bool, device=x.device); torch.full_like(x, n)"""),
    ],
    "methods": [
        *each(
            "x.@()", "float double half bfloat16 bool cfloat cdouble contiguous clone detach exp"
        ),
        *each("m.@()", "long int short char byte"),
        *each(
            "x.@()", "size dim ndimension numel nelement element_size is_floating_point is_complex"
        ),
        *cases("""x.to(torch.float32); x.to(y.dtype); x.to(m); x.to(x.device, torch.float64)
            x.type_as(W); x.to(device=x.device, dtype=torch.half, non_blocking=True)
            x.type(torch.float32); x.data; x.size(-1); x.shape; x.shape[1:].numel(); x.itemsize
            x.nbytes; x.is_cuda; x.is_cpu; x.masked_fill(m, 0); x.masked_fill(~m, -k)
            x.where(m, y); x.clamp_min(0); x.clamp_max(max=k); x.pow(2)
            x.nan_to_num(k, neginf=-9); W.mul(x); Y.masked_fill(m, 1); Y.type_as(x)
            (x + y).mul_(2).clamp_(min=0)"""),
    ],
    "reductions": [
        *each(
            "x.@(1)",
            """sum nansum mean nanmean prod amax amin max min argmax argmin any all count_nonzero
            logsumexp var std cumsum cumprod logcumsumexp cummax cummin softmax log_softmax""",
        ),
        *cases("""x.sum(); x.max(); x.var(); x.argmax(); x.sum(()); x.any(()); x[0, 0].sum(0)
            x[0, 0].cumsum(0); torch.sum(x, dim=[1], keepdim=True, dtype=torch.float64)
            x.mean(axis=1, keepdims=True); x.var(False); x.var(1, False)
            x.std(dim=1, correction=0); torch.var_mean(x, 1); torch.std_mean(x, 1)
            x.max(dim=-1, keepdim=True).values; x.aminmax(dim=1); x.round().cummax(1)
            x.round().max(1); x.norm(); x.norm(1, 1); torch.norm(x, dim=1, keepdim=True)
            torch.linalg.norm(x, dim=1); torch.linalg.vector_norm(x, np.inf, 1)
            torch.linalg.vecdot(x, w); torch.special.logsumexp(x, 1)
            F.softmax(x, dim=-1, dtype=torch.float32); F.log_softmax(x, 1)
            torch.special.softmax(x, 1); torch.special.log_softmax(x, 1)
            F.layer_norm(x, (4,), w, w); F.layer_norm(c, c.shape[1:], y, eps=k)
            F.rms_norm(x, [4], w, 1e-6); F.rms_norm(x / 4096, (4,))
            F.rms_norm(x, (4,), w.float()); F.group_norm(x, n, w, w); F.normalize(x)
            F.normalize(x, p=1, dim=-1, eps=k); F.cosine_similarity(x, w)"""),
    ],
    "shapes": cases("""
        x.view(-1); x.view(n, -1); x.reshape(x.shape[::-1]); x.view_as(y); x.reshape_as(y.T)
        c.flatten(1); x.ravel(); x.unflatten(-1, (2, -1)); x.unsqueeze(-1); x[:1].squeeze()
        x.squeeze(0); w.expand(3, -1); w.expand_as(x); torch.broadcast_to(w, (3, 4)); x.T; x.t()
        c.mT; c.transpose(0, -1); c.permute(2, 0, 1); c.movedim(0, 2); c.moveaxis(2, 0)
        c.swapaxes(0, 1); c.swapdims(0, 1); x.flip(0, 1); torch.flip(x, [-1])
        x.chunk(2, dim=-1); x.chunk(5, 1); x.split(2); torch.split(x, [1, 3], 1)
        x.tensor_split(3, 1); x.unbind(1); x.narrow(1, -3, n); x.select(1, -1)
        torch.cat([x, m], -1); torch.concat((x, Y)); torch.concatenate([x, y], axis=1)
        torch.cat([w[:0], x]); torch.stack([x, y], dim=1); x.roll(1, 1)
        torch.roll(x, shifts=-1); x.repeat_interleave(n, dim=1); w.repeat(2, 2); x.tile((2,))
        x.diff(); x.index_select(1, i[0]); F.embedding(i, x); F.embedding(i, Y, padding_idx=-1)
        Y[j]; F.glu(x)
    """),
}
