"""Small training steps of many architectures, and their FLOPs by a way that shares no code with ours.

`build(name)` gives `(model, batch)`, where `model(**batch).loss` is the loss. `reference_flops(name)` builds
the same mathematics from explicit matmuls (eager attention, looped experts, no checkpointing, no fused RNN)
and has torch's FlopCounterMode count that.
"""

import contextlib
from types import SimpleNamespace

import torch
import transformers as hf
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count

ROWS, LENGTH, VOCAB = 2, 128, 256
ENCODER = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 160}
DECODER = {**ENCODER, "vocab_size": VOCAB, "num_key_value_heads": 2, "use_cache": False, "pad_token_id": 0}
SEQ2SEQ = {
    "vocab_size": VOCAB,
    "d_model": 64,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 160,
    "decoder_ffn_dim": 160,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "use_cache": False,
}
VISION = {**ENCODER, "image_size": 64, "patch_size": 8}
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def tokens(length=LENGTH):
    return torch.randint(3, VOCAB - 1, (ROWS, length))


def text(length=LENGTH):
    ids = tokens(length)
    return {"input_ids": ids, "labels": ids.clone()}


def images():
    return {"pixel_values": torch.randn(ROWS, 3, 64, 64), "labels": torch.randint(2, (ROWS,))}


def from_config(kind, config, plain, **fast):
    slow = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return getattr(hf, f"AutoModel{kind}").from_config(config, **(slow if plain else fast))


def decoder(config, plain, length=LENGTH):
    return from_config("ForCausalLM", config, plain), text(length)


def classifier(config, plain):
    return from_config("ForImageClassification", config, plain), images()


class WithLoss(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        y = self.net(x)
        return SimpleNamespace(loss=(y[0] if isinstance(y, tuple) else y).square().mean())


def plain_net(net, *shape):
    return WithLoss(net), {"x": torch.randn(ROWS, *shape)}


@case
def gpt2(plain):
    return decoder(hf.GPT2Config(vocab_size=VOCAB, n_embd=64, n_layer=2, n_head=4, use_cache=False), plain)


@case
def llama_gqa(plain):
    return decoder(hf.LlamaConfig(**DECODER), plain)


@case
def llama_long_context(plain):
    return decoder(hf.LlamaConfig(**DECODER), plain, 1024)


@case
def llama_padded(plain):
    model, batch = llama_gqa(plain)
    return model, batch | {"attention_mask": (torch.arange(LENGTH) < torch.tensor([[LENGTH], [40]])).long()}


@case
def llama_lora(plain):
    import peft

    model, batch = llama_gqa(plain)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])), batch


@case
def llama_checkpointed(plain, reentrant=False):
    model, batch = llama_gqa(plain)
    if not plain:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model, batch


@case
def llama_checkpointed_reentrant(plain):
    return llama_checkpointed(plain, reentrant=True)


@case
def gemma2_sliding_window(plain):
    return decoder(hf.Gemma2Config(**DECODER, head_dim=32, sliding_window=32), plain)


@case
def mixtral(plain):
    return decoder(hf.MixtralConfig(**DECODER, num_local_experts=8, num_experts_per_tok=2), plain)


@case
def deepseek_latent_attention(plain):
    sizes = {
        "q_lora_rank": 32,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
    }
    experts = {
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "n_group": 1,
        "topk_group": 1,
    }
    return decoder(
        hf.DeepseekV3Config(
            **DECODER | {"num_key_value_heads": 4}, **sizes, **experts, first_k_dense_replace=1
        ),
        plain,
    )


@case
def bloom_alibi(plain):
    return decoder(
        hf.BloomConfig(vocab_size=VOCAB, hidden_size=64, n_layer=2, n_head=4, use_cache=False), plain
    )


@case
def mamba(plain):
    return decoder(
        hf.MambaConfig(vocab_size=VOCAB, hidden_size=64, num_hidden_layers=2, use_cache=False), plain, 16
    )


@case
def mamba2(plain):
    sizes = {"num_heads": 8, "head_dim": 16, "state_size": 16, "n_groups": 1, "chunk_size": 16}
    return decoder(
        hf.Mamba2Config(vocab_size=VOCAB, hidden_size=64, num_hidden_layers=2, use_cache=False, **sizes),
        plain,
        32,
    )


@case
def bert(plain):
    return from_config("ForMaskedLM", hf.BertConfig(vocab_size=VOCAB, **ENCODER), plain), text()


@case
def t5(plain):
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 160, "num_layers": 2, "num_heads": 4}
    config = hf.T5Config(vocab_size=VOCAB, decoder_start_token_id=0, use_cache=False, **sizes)
    return from_config("ForSeq2SeqLM", config, plain), {"input_ids": tokens(), "labels": tokens(48)}


@case
def whisper(plain):
    config = hf.WhisperConfig(**SEQ2SEQ, num_mel_bins=16, max_source_positions=50)
    batch = {"input_features": torch.randn(ROWS, 16, 100), "labels": tokens(24)}
    return from_config("ForSpeechSeq2Seq", config, plain), batch


@case
def wav2vec2(plain):
    convolutions = {
        "conv_dim": (32, 32),
        "conv_stride": (5, 2),
        "conv_kernel": (10, 3),
        "num_conv_pos_embeddings": 16,
    }
    config = hf.Wav2Vec2Config(**ENCODER, **convolutions, layerdrop=0.0, mask_time_prob=0.0)
    batch = {"input_values": torch.randn(ROWS, 800), "labels": torch.randint(2, (ROWS,))}
    return from_config("ForAudioClassification", config, plain), batch


@case
def clip(plain):
    config = hf.CLIPConfig(
        text_config={**ENCODER, "vocab_size": VOCAB}, vision_config=VISION, projection_dim=32
    )
    batch = {"input_ids": tokens(32), "pixel_values": images()["pixel_values"], "return_loss": True}
    return from_config("", config, plain), batch


@case
def llava(plain, pictures=1):
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**VISION | {"patch_size": 16}),
        text_config=hf.LlamaConfig(**DECODER),
        image_token_index=VOCAB - 1,
    )
    batch = text()
    batch["input_ids"][:, : 16 * pictures] = VOCAB - 1
    batch["pixel_values"] = torch.randn(ROWS * pictures, 3, 64, 64)
    return from_config("ForImageTextToText", config, plain), batch


@case
def vit(plain):
    return classifier(hf.ViTConfig(**VISION), plain)


@case
def vit_linear_probe(plain):
    model, batch = vit(plain)
    model.vit.requires_grad_(False)
    return model, batch


@case
def swin(plain):
    return classifier(
        hf.SwinConfig(image_size=64, embed_dim=32, depths=[2, 2], num_heads=[2, 4], window_size=4), plain
    )


@case
def resnet(plain):
    return classifier(hf.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1]), plain)


@case
def mobilenet(plain):
    return classifier(hf.MobileNetV2Config(depth_multiplier=0.35, image_size=64), plain)


def _timm(name, **sizes):
    import timm

    return plain_net(timm.create_model(name, num_classes=10, **sizes), 3, 64, 64)


@case
def timm_convnext(plain):
    return _timm("convnext_atto", depths=(1, 1, 1, 1))


@case
def timm_efficientnet(plain):
    return _timm("test_efficientnet")


@case
def timm_mixer(plain):
    import timm

    return plain_net(timm.models.MlpMixer(10, 64, patch_size=8, num_blocks=2, embed_dim=64), 3, 64, 64)


@case
def lstm(plain):
    return plain_net(nn.LSTM(32, 64, num_layers=2, batch_first=True), LENGTH, 32)


@case
def lstm_bidirectional_projected(plain):
    return plain_net(
        nn.LSTM(32, 64, num_layers=2, bidirectional=True, proj_size=16, batch_first=True), 12, 32
    )


@case
def gru(plain):
    return plain_net(nn.GRU(32, 64, num_layers=2, bidirectional=True, batch_first=True), 12, 32)


@case
def torch_encoder(plain):
    layer = nn.TransformerEncoderLayer(64, 4, 160, dropout=0.0, batch_first=True)
    return plain_net(nn.TransformerEncoder(layer, 2), LENGTH, 64)


@case
def video_3d(plain):
    layers = (
        nn.Conv3d(3, 16, 3, padding=1),
        nn.Conv3d(16, 16, 3, 2, groups=4),
        nn.ConvTranspose3d(16, 4, 2, 2),
    )
    return plain_net(nn.Sequential(*layers), 3, 8, 16, 16)


class UNet(nn.Module):
    """A denoiser in small: a time embedding, attention at the bottom, and a skip around it."""

    def __init__(self):
        super().__init__()
        self.time, self.first, self.down = (
            nn.Linear(8, 32),
            nn.Conv2d(3, 32, 3, padding=1),
            nn.Conv2d(32, 64, 4, 2, 1),
        )
        self.attention = nn.MultiheadAttention(64, 4, batch_first=True)
        self.up, self.last = nn.ConvTranspose2d(64, 32, 4, 2, 1, groups=2), nn.Conv2d(64, 3, 3, padding=1)

    def forward(self, x):
        skip = self.first(x) + self.time(x.new_ones(len(x), 8))[..., None, None]
        low = self.down(skip)
        flat = low.flatten(2).transpose(1, 2)
        low = self.attention(flat, flat, flat)[0].transpose(1, 2).reshape(low.shape)
        return self.last(torch.cat([self.up(low), skip], 1))


@case
def diffusion_unet(plain):
    return plain_net(UNet(), 3, 16, 16)


class GraphNet(nn.Module):
    """Messages along edges, then a bilinear score for each edge."""

    def __init__(self):
        super().__init__()
        self.message, self.score = nn.Linear(32, 16), nn.Parameter(torch.randn(4, 16, 16))

    def forward(self, x, edges):
        nodes = x.index_add(0, edges[1], self.message(torch.cat([x[edges[0]], x[edges[1]]], 1)).to(x.dtype))
        return SimpleNamespace(
            loss=torch.einsum("ei,oij,ej->eo", nodes[edges[0]], self.score, nodes[edges[1]]).square().mean()
        )


@case
def graph_network(plain):
    return GraphNet(), {"x": torch.randn(50, 16), "edges": torch.randint(50, (2, 400))}


class Distillation(nn.Module):
    def __init__(self, plain):
        super().__init__()
        self.student = llama_gqa(plain)[0]
        self.teacher = decoder(hf.LlamaConfig(**DECODER | {"num_hidden_layers": 3}), plain)[0]

    def forward(self, input_ids):
        with torch.no_grad():
            target = self.teacher(input_ids).logits
        return SimpleNamespace(loss=(self.student(input_ids).logits - target).square().mean())


@case
def distillation(plain):
    return Distillation(plain), {"input_ids": tokens()}


def build(name, plain=False, device="cpu", **options):
    torch.manual_seed(0)
    hf.logging.set_verbosity_error()
    model, batch = CASES[name](plain, **options)
    return model.train().to(device), {k: v.to(device) if torch.is_tensor(v) else v for k, v in batch.items()}


def _convolution_gradients(
    grad, x, weight, _bias, _stride, _pad, _dilation, transposed, _out, _groups, wanted, **_
):
    # torch's own formula forgets the groups of the weight's gradient.
    return sum(wanted[:2]) * conv_flop_count(x, weight, grad, transposed)


@contextlib.contextmanager
def reference_counter():
    formulas = {torch.ops.aten.convolution_backward: _convolution_gradients}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False), counter:
        yield counter


def reference_flops(name):
    model, batch = build(name, plain=True)
    with reference_counter() as counter:
        model(**batch).loss.backward()
    return counter.get_total_flops()
