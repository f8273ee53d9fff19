"""Programs that are timed with their backward pass, in all their floating-point arguments."""

from functools import partial

from benchmarks.programs import registry

inputs = partial(registry.inputs, backward=True)


@inputs(4096, ("bfloat16", "n", 50257), (50257, "n"))
def cross_entropy(xp, x, target):
    return xp.cross_entropy(x, target)


@inputs(16384, ("bfloat16", "n", 4096), ("bfloat16", "n", 4096), ("bfloat16", 4096))
def trained_gated_norm(xp, x, gate, weight):
    return xp.rms_norm(x * xp.math.silu(gate), weight)


@inputs(8191, ("bfloat16", "n", 11008), ("bfloat16", "n", 11008))
def swiglu(xp, gate, up):
    return xp.math.silu(gate) * up


@inputs(32749, ("bfloat16", "n", 3072), ("bfloat16", 3072))
def bias_and_activation(xp, x, bias):
    y = x + bias
    return y * xp.math.sigmoid(1.702 * y)


@inputs(65521, ("float16", "n", 1024), ("float16", "n", 1024), ("float16", 1024), ("float16", 1024))
def scaled_skip_norm(xp, x, skip, weight, bias):
    return xp.layer_norm(x + 1.4 * skip, weight, bias)


@inputs(61, ("bfloat16", "n", 12, 384, 384))
def scaled_softmax(xp, scores):
    return xp.softmax(scores * 0.125, -1)


@inputs(100003, ("float32", "n", 512), ("float32", "n", 512))
def cosine_loss(xp, a, b):
    return 1 - xp.sum(a * b, -1) * xp.math.rsqrt(xp.sum(a * a, -1) * xp.sum(b * b, -1))


@inputs(2039, ("bfloat16", "n", 32000), ("bfloat16", "n", 32000))
def distillation(xp, student, teacher):
    wanted = xp.log_softmax(teacher, -1)
    return xp.sum(xp.math.exp(wanted) * (wanted - xp.log_softmax(student, -1)), -1)


@inputs(31, ("bfloat16", "n", 2048, 1152), ("bfloat16", "n", 1, 1152), ("bfloat16", "n", 1, 1152))
def adaptive_norm(xp, x, scale, shift):
    return xp.layer_norm(x) * (1 + scale) + shift


@inputs(127, ("float32", "n", 128, 56, 56), ("float32", 128, 1, 1), ("float32", 128, 1, 1))
def channel_activation(xp, x, scale, shift):
    return xp.math.silu(x * scale + shift)


@inputs(1021, ("float32", "n", 128, 384))
def pooled_embedding(xp, x):
    return xp.l2_norm(xp.mean(x, 1))


@inputs(50021, ("float32", "n", 1280), ("float32", 1280), ("float32", 1280), ("float32", 1))
def dynamic_tanh(xp, x, weight, bias, alpha):
    return xp.math.tanh(alpha * x) * weight + bias
