"""An MTP layer for a tiny checkpoint, and what it should predict, from transformers' modules alone."""

import copy

import torch

from tests.support import models

_NAMES = {
    "qwen": ("mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"),
    "glm4": tuple(f"model.layers.2{end}" for end in ("", ".enorm", ".hnorm", ".eh_proj", ".shared_head.norm")),
}


class Mtp:
    """fc([norm(embedding), norm(hidden)]), one layer of full attention, a norm, and the model's own head."""

    def __init__(self, folder):
        """Adds the layer's weights to the checkpoint in `folder`. They are those of its last layer."""
        self.model, stored = copy.deepcopy(models.transformers_model(folder)), models.read_weights(folder)
        self.trunk = copy.deepcopy(self.model.model)  # a model of that layer alone
        self.trunk.layers = self.trunk.layers[-1:]
        self.trunk.config.num_hidden_layers = 1
        if getattr(self.trunk.config, "layer_types", None):
            self.trunk.config.layer_types = ["full_attention"]
        self.norms = [copy.deepcopy(self.trunk.norm) for _ in range(2)]
        self.fc = torch.nn.Linear(2 * 128, 128, bias=False)
        torch.manual_seed(1)
        for norm in (*self.norms, self.trunk.norm):
            norm.weight.data += 0.3 * torch.randn(128)
        layer, *others = _NAMES[self.model.config.model_type[:4]]
        modules = (*self.norms, self.fc, self.trunk.norm)
        added = {f"{name}.weight": module.weight.data for name, module in zip(others, modules, strict=True)}
        added |= {f"{layer}.{name.partition('.layers.1.')[2]}": x for name, x in stored.items() if ".layers.1." in name}
        models.write_weights(folder, stored | {name: x.clone() for name, x in added.items()})

    @torch.no_grad()
    def draft_logits(self, token_ids, count):
        """Of each of that many greedy drafts after the tokens."""
        tokens, logits = list(token_ids), []
        states = self.model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        for _ in range(count):
            embedded = self.trunk.embed_tokens(torch.tensor([tokens[1:]]))
            joined = self.fc(torch.cat([self.norms[0](embedded), self.norms[1](states)], -1))
            last = self.trunk(inputs_embeds=joined, use_cache=False).last_hidden_state[:, -1:]
            logits.append(self.model.lm_head(last)[0, 0])
            tokens, states = [*tokens, int(logits[-1].argmax())], torch.cat([states, last], 1)
        return torch.stack(logits)
