"""Each layout of routed experts, against plain transformers and peft."""

from functools import cache

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.kit import reference, tiny
from tests.kit.manifests import spec_of
from tests.kit.train_model import export, load_train_model, perturb
from tunelet_api.reasons import JobError
from tunelet_model import moe
from tunelet_sidecar.export.merge import merge

IDS = torch.arange(6, 60).view(2, -1)
_NEMOTRON = {
    "hybrid_override_pattern": "ME*E",
    "head_dim": 8,
    "mamba_num_heads": 8,
    "mamba_head_dim": 8,
    "ssm_state_size": 8,
    "n_groups": 1,
    "chunk_size": 16,
    "n_routed_experts": 4,
    "moe_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 16,
}
# Square stacks would hide it if a transposed one were taken for the other kind.
LAYOUTS = {
    "transposed, with biases": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}),
    "without a gate": ("nemotron_h", _NEMOTRON),
    "in a latent space": ("nemotron_h", _NEMOTRON | {"moe_latent_size": 24}),
    "given scaled tokens": ("llama4_text", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @cache
    def save(layout):
        family, settings = LAYOUTS[layout]
        model = tiny.model(family, **settings)
        for name, parameter in model.named_parameters():
            if ".experts." in name:  # Biases start at 0.
                torch.nn.init.normal_(parameter, std=0.1)
        folder = tmp_path_factory.mktemp(family)
        model.save_pretrained(folder)
        return folder

    return save


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_weight_gets_the_gradient_that_transformers_gives_it(layout, base):
    ours = load_train_model(base(layout), method="full").model
    plain = reference.base(base(layout))
    assert moe.plain_experts(ours).keys() == moe.fused_experts(ours).keys() != set()
    for model in (ours, plain):
        model(IDS, labels=IDS, use_cache=False).loss.backward()
    for name, parameter in plain.named_parameters():
        torch.testing.assert_close(ours.get_parameter(name).grad, parameter.grad, rtol=1e-4, atol=1e-5, msg=name)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_expert_lora_has_our_logits_in_plain_peft_and_when_merged(layout, base, tmp_path):
    lora = {"experts": True, "rank": 3, "rankPattern": {"down_proj": 5}}
    train_model = perturb(load_train_model(base(layout), lora=lora), 0.05)
    expected = train_model.model(IDS).logits
    adapter = export(train_model, tmp_path)
    plain = PeftModel.from_pretrained(reference.base(base(layout)), adapter)
    torch.testing.assert_close(plain(IDS).logits, expected, rtol=1e-4, atol=1e-4)
    merge(adapter, base(layout), train_model.spec, tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(IDS).logits, expected, rtol=1e-4, atol=1e-4)

    for name, parameter in train_model.named_parameters():
        if name.endswith("proj_lora_B"):
            parameter.data.zero_()
    assert (train_model.model(IDS).logits - expected).abs().max() > 0.01, "the experts' factors count"


def test_experts_with_a_norm_of_their_own_are_left_to_transformers(base):
    model = reference.base(base("transposed, with biases"))
    for experts in moe.fused_experts(model).values():
        experts.has_post_expert_norm = True
    with pytest.raises(JobError, match=r"lora\.experts needs routed experts .* has another type"):
        moe.check_experts(model, spec_of(lora={"experts": True}))
