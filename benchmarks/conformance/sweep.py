"""Further architectures, built as those of zoo.py are and as small as their libraries allow."""

import importlib.util
from pathlib import Path

_spec = importlib.util.spec_from_file_location("_builders", Path(__file__).with_name("zoo.py"))
zoo = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(zoo)
CASES = zoo.CASES
CASES.clear()

ANY, ODD, BATCH, HIDDEN = zoo.ANY, zoo.ODD, zoo.BATCH, zoo.HIDDEN
SMALL, LLM, SPEECH = (dict(o, num_hidden_layers=1) for o in (zoo.SMALL, zoo.LLM, zoo.SPEECH))
ONE_EACH = (1, 1, 1, 1)
SEQ2SEQ = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
GPT = {"n_embd": 32, "n_layer": 1, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}

for name in ("vgg11", "shufflenet_v2_x0_5", "mnasnet0_5", "regnet_y_400mf", "efficientnet_b0"):
    zoo.add_torchvision(name, ODD, num_classes=10)
zoo.add_torchvision("convnext_tiny", ODD)
zoo.add_torchvision("swin_v2_t", ODD)
zoo.add_torchvision("deeplabv3_mobilenet_v3_large", ODD, weights_backbone=None)

zoo.add_timm("test_efficientnet", ODD, pad_type="same")
zoo.add_timm("test_nfnet", ODD)
zoo.add_timm("test_byobnet", ODD)
zoo.add_timm("test_mambaout", ODD)
zoo.add_timm("test_convnext", ODD)
zoo.add_timm("resnest14d", ODD)
zoo.add_timm("legacy_seresnet18", ODD)
zoo.add_timm("skresnet18", ODD)
zoo.add_timm("res2net50_26w_4s", ODD, layers=ONE_EACH)
zoo.add_timm("resnetblur18", ODD, layers=ONE_EACH)
zoo.add_timm("poolformer_s12", ODD)
zoo.add_timm("focalnet_tiny_srf", ODD)
zoo.add_timm("inception_next_atto", ODD, depths=ONE_EACH)
zoo.add_timm("xcit_nano_12_p16_224", ANY, depth=1)
zoo.add_timm("davit_tiny", ODD, depths=(1, 1), embed_dims=(32, 64), num_heads=(2, 2))
zoo.add_timm("twins_svt_small", ANY, depths=(2, 1, 1, 1))
zoo.add_timm("coat_lite_tiny", BATCH, serial_depths=ONE_EACH)
zoo.add_timm("mobilevit_xxs", ANY)
zoo.add_timm("efficientvit_b0", ANY)
zoo.add_timm("tiny_vit_5m_224", ANY, depths=ONE_EACH)
zoo.add_timm("eva02_tiny_patch14_224", ANY, depth=1, dynamic_img_size=True, dynamic_img_pad=True)
zoo.add_timm("deit_tiny_distilled_patch16_224", ANY, depth=1, dynamic_img_size=True)
zoo.add_timm("swin_tiny_patch4_window7_224", ANY, depths=(2,), strict_img_size=False)
zoo.add_timm("swinv2_tiny_window8_256", ANY, depths=(2,), num_heads=(3,), strict_img_size=False)
zoo.add_timm("beit_base_patch16_224", BATCH, depth=1, embed_dim=48)
zoo.add_timm("cait_xxs24_224", BATCH, depth=1)
zoo.add_timm("mixer_s32_224", BATCH)
zoo.add_timm("pit_ti_224", BATCH, depth=(1, 1, 1))
zoo.add_timm("convit_tiny", BATCH, depth=2, local_up_to_layer=1)
zoo.add_timm("nest_tiny", BATCH)
zoo.add_timm("crossvit_9_240", BATCH, depth=[[1, 1, 0]])

for name in ("Roberta", "DebertaV2", "Electra", "MPNet", "ConvBert", "RoFormer", "Nystromformer"):
    zoo.add_text(f"{name}Model", HIDDEN, **SMALL)
zoo.add_text("DebertaModel", HIDDEN, relative_attention=True, pos_att_type=["c2p", "p2c"], **SMALL)
zoo.add_text("AlbertModel", HIDDEN, embedding_size=16, **SMALL)
zoo.add_text("DistilBertModel", HIDDEN, dim=32, n_layers=1, n_heads=4, hidden_dim=64)
zoo.add_text("ModernBertModel", HIDDEN, local_attention=8, pad_token_id=0, **zoo.SMALL)
zoo.add_text("XLNetModel", HIDDEN, d_model=32, n_layer=1, n_head=4, d_inner=64)
zoo.add_text("CLIPTextModel", "pooler_output", bos_token_id=1, eos_token_id=2, **SMALL)
zoo.add_text("MistralForCausalLM", "logits", sliding_window=24, **LLM)
zoo.add_text("Gemma2ForCausalLM", "logits", sliding_window=8, head_dim=8, **LLM)
zoo.add_text("Phi3ForCausalLM", "logits", **LLM)
zoo.add_text("Qwen3MoeForCausalLM", "logits", **EXPERTS, **LLM)
zoo.add_text("GPTNeoXForCausalLM", "logits", **SMALL)
zoo.add_text("OPTForCausalLM", "logits", ffn_dim=64, word_embed_proj_dim=32, **SMALL)
zoo.add_text("FalconForCausalLM", "logits", alibi=True, **SMALL)
zoo.add_text("GPTJForCausalLM", "logits", rotary_dim=4, **GPT)
zoo.add_text("BloomForCausalLM", "logits", hidden_size=32, n_layer=1, n_head=4)
zoo.add_text("BartForConditionalGeneration", "logits", decoder=True, **SEQ2SEQ)
zoo.add_text("M2M100Model", HIDDEN, decoder=True, **SEQ2SEQ)
zoo.add_text("LEDModel", HIDDEN, decoder=True, attention_window=8, **SEQ2SEQ)
zoo.add_text("LongT5EncoderModel", HIDDEN, local_radius=3, **T5)
zoo.add_vision("ViTModel", [HIDDEN], BATCH, **SMALL)
zoo.add_vision("SwinModel", [HIDDEN], ODD, embed_dim=16, depths=[2, 1], num_heads=[2, 2])
zoo.add_vision("ConvNextModel", [HIDDEN], ODD, depths=ONE_EACH, hidden_sizes=[8] * 4)
zoo.add_vision("CvtModel", [HIDDEN], ODD, depth=[1, 2, 3])
zoo.add_vision("MobileNetV1Model", [HIDDEN], ODD, depth_multiplier=0.25)
zoo.add_vision("GLPNModel", [HIDDEN], ODD, depths=ONE_EACH)
zoo.add_audio("HubertModel", **SPEECH)
zoo.add_audio("WavLMModel", **SPEECH)
