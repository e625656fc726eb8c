"""Writes tests/data/architectures.json.gz. It needs PyTorch and transformers, and not jaxsparse.

For each architecture, it records the tensors as `save_pretrained` names them and as the model
holds them: the shape, and the class of the layer. Of like blocks, only the first is kept.
"""

import gzip
import json
import re
from pathlib import Path

CAUSAL = """Llama Qwen3 Phi3 GPTNeo GPTNeoX GPTJ GPTBigCode Starcoder2 OPT Bloom Falcon Mpt BioGpt
    Mamba Rwkv RecurrentGemma Jamba Mixtral Qwen2Moe Qwen3Moe Qwen3Next DeepseekV3 GptOss Llama4
    GraniteMoe JetMoe Dbrx Phimoe HunYuanMoEV1 Cohere TrOCR"""
MASKED = "Roberta DistilBert Albert Electra DebertaV2 ModernBert MPNet"
CONDITIONAL = "Gemma3 SwitchTransformers T5 Bart FSMT Whisper Llava Qwen2VL Blip"
IMAGES = "ViT Swin ResNet ConvNext MobileNetV2"
OTHERS = """GPT2LMHeadModel GPT2DoubleHeadsModel OpenAIGPTLMHeadModel CTRLLMHeadModel
    XLNetLMHeadModel XLMWithLMHeadModel BertForPreTraining ElectraForPreTraining
    RobertaForSequenceClassification DistilBertForSequenceClassification
    LlamaForSequenceClassification LongformerForQuestionAnswering Wav2Vec2ForCTC EncodecModel
    SpeechT5HifiGan VitsModel Dinov2Model CLIPModel SiglipModel SamModel
    SegformerForSemanticSegmentation DPTForDepthEstimation YolosForObjectDetection
    ImageGPTForCausalImageModeling"""
GROUPS = {
    "ForCausalLM": CAUSAL,
    "ForMaskedLM": MASKED,
    "ForConditionalGeneration": CONDITIONAL,
    "ForImageClassification": IMAGES,
    "": OTHERS,
}
LAYERS = ("Linear", "Conv1D", "Embedding", "LSTM", "_ConvTransposeNd", "_ConvNd")


def shorten(config):
    limits = dict.fromkeys(("num_hidden_layers", "decoder_layers", "depth"), 5)
    limits |= dict.fromkeys(("num_experts", "n_routed_experts", "num_local_experts"), 8)
    for name, most in limits.items():
        if isinstance(value := getattr(config, name, None), int) and value > most:
            setattr(config, name, most)
    for name in getattr(config, "sub_configs", {}):
        if getattr(config, name, None) is not None:
            shorten(getattr(config, name))


def class_of(model, name):
    layer = model.get_submodule(name.rpartition(".")[0])
    if "Router" in type(layer).__name__:
        return "Router"
    if "Experts" in type(layer).__name__:
        transposed = getattr(layer, "is_transposed", "Llama4" in type(layer).__name__)
        return "TransposedExperts" if transposed else "Experts"
    known = next((c.__name__ for c in type(layer).__mro__ if c.__name__ in LAYERS), "")
    return "Head" if known == "Linear" and layer is model.get_output_embeddings() else known


def first_blocks(tensors):
    seen = {}
    for name, about in tensors.items():
        seen.setdefault(re.sub(r"\.\d+\.", ".N.", name), (name, about))
    layers = {name.rpartition(".")[0] for name, _ in seen.values()}
    return {name: about for name, about in tensors.items() if name.rpartition(".")[0] in layers}


def record(name):
    import torch
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    config = (cls := getattr(transformers, name)).config_class()
    shorten(config)
    if "HunYuan" in name:  # Two default configs are incomplete.
        config.head_dim, config.num_experts = 128, 4
    if "Dbrx" in name:
        config.attn_config.rope_theta = 1e4
    with torch.device("meta"):
        model = cls(config)
    held = {k: v for k, v in model.state_dict().items() if v.is_floating_point()}
    classes = {key: class_of(model, key) for key in held}
    renamed = {id(held[key]): classes[key] for key in held}
    forms = []
    for tensors in (revert_weight_conversion(model, dict(held)), held):
        # What is neither held nor renamed was cut out of a fused tensor, one Linear at a time.
        found = {k: classes.get(k, renamed.get(id(v), "Linear")) for k, v in tensors.items()}
        form = first_blocks({key: [list(tensors[key].shape), found[key]] for key in tensors})
        forms += [form] * (form not in forms)
    return {"model_type": config.model_type, "forms": forms}


if __name__ == "__main__":
    names = [stem + ending for ending, stems in GROUPS.items() for stem in stems.split()]
    text = json.dumps({name: record(name) for name in names}, separators=(",", ":"))
    file = Path(__file__).parents[1] / "data" / "architectures.json.gz"
    file.write_bytes(gzip.compress(text.encode(), mtime=0))
