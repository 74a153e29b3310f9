"""How far a quantized model is from what it should give."""


def kl(model):
    return model.hf_quantizer.outcome.summary["quality"]["mean_kl_divergence"]


def gap(found, meant):
    """Between logits: the median over tokens, since in half precision a near-tie sends some to other experts."""
    return float(((found.float().cpu() - meant).norm(dim=-1) / meant.norm(dim=-1)).median())
