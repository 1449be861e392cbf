"""Plain single-process models that share no code with megaloom, and a plain loop that trains them."""

import math

import torch
import torch.nn.functional as F

from tests.support.runs import Step
from tests.support.tiny import global_batch, microbatches, random_weight


class Weights(dict):
    """Leaf tensors by logical name."""

    def add(self, name, *shape):
        self[name] = random_weight(name, shape).requires_grad_()


class Reference:
    """A decoder written out as equations. Tests of custom providers override its methods."""

    def __init__(self, model):
        self.model, self.weights, self.router_biases, self.loads = model, Weights(), {}, {}
        self.loss_weights = {"lm": 1.0}
        self.weights.add("embedding.weight", model.vocab_size, model.hidden_size)
        if model.positions == "learned":
            self.weights.add("positions.weight", model.max_positions, model.hidden_size)
        for layer in range(model.num_layers):
            self.add_layer(f"layers.{layer}")
        self.add_extras()
        if model.norm_placement == "pre":
            self.add_norm("final_norm")
        if not model.tie_embeddings:
            self.weights.add("head.weight", model.vocab_size, model.hidden_size)

    def add_layer(self, name):
        model = self.model
        width, hidden = model.num_heads * model.head_size, model.hidden_size
        self.add_norm(f"{name}.attention_norm")
        self.add_linear(
            f"{name}.attention.qkv", width + 2 * model.num_kv_heads * model.head_size, hidden, model.qkv_bias
        )
        self.add_linear(f"{name}.attention.output", hidden, width, model.bias)
        self.add_norm(f"{name}.mlp_norm")
        number = int(name.split(".")[1]) if name.startswith("layers") else model.num_layers - 1
        if model.num_experts and number not in model.dense_layers:
            self.add_experts(f"{name}.mlp")
        else:
            self.add_mlp(f"{name}.mlp", model.ffn_size)

    def add_mlp(self, name, size, *experts):
        model = self.model
        self.add_linear(
            f"{name}.up",
            size * (1 + model.activation.endswith("glu")),
            model.hidden_size,
            model.bias,
            *experts,
        )
        self.add_linear(f"{name}.down", model.hidden_size, size, model.bias, *experts)

    def add_experts(self, name):
        model = self.model
        self.weights.add(f"{name}.router.weight", model.num_experts, model.hidden_size)
        self.router_biases[name] = torch.zeros(model.num_experts, dtype=torch.float64)
        self.add_mlp(name, model.expert_ffn_size, model.num_experts)
        if model.shared_ffn_size:
            self.add_mlp(f"{name}.shared", model.shared_ffn_size)

    def add_extras(self):
        model = self.model
        for depth in range(1 if model.mtp_shared else model.mtp_depth):
            self.add_layer(f"mtp.depths.{depth}.block")
            self.weights.add(f"mtp.depths.{depth}.mix", model.hidden_size, 2 * model.hidden_size)
            for norm in ("hidden", "token", "output"):
                self.add_norm(f"mtp.depths.{depth}.{norm}_norm")
            self.loss_weights["mtp"] = model.mtp_loss_weight
        for name, weight in (("balance", model.balance_loss_weight), ("router_z", model.z_loss_weight)):
            if self.router_biases and weight:
                self.loss_weights[name] = weight

    def add_norm(self, name):
        self.weights.add(f"{name}.weight", self.model.hidden_size)
        if self.model.norm == "layernorm":
            self.weights.add(f"{name}.bias", self.model.hidden_size)

    def add_linear(self, name, rows, columns, bias, *experts):
        self.weights.add(f"{name}.weight", *experts, rows, columns)
        if bias:
            self.weights.add(f"{name}.bias", *experts, rows)

    def losses(self, batch):
        """Each loss's sum and count."""
        self.batch, self.extra = batch, {}
        self.positions = batch.get("position_ids", torch.arange(batch["tokens"].shape[1])[None])
        x = self.weights["embedding.weight"][batch["tokens"]]
        if self.model.positions == "learned":
            x = x + self.weights["positions.weight"][self.positions]
        for layer in range(self.model.num_layers):
            x = self.layer(x, layer)
        self.look_ahead(x, batch)
        if self.model.norm_placement == "pre":
            x = self.norm(x, "final_norm")
        return {"lm": token_loss(self.logits(x), batch, self.model.label_smoothing), **self.extra}

    def logits(self, x):
        return x @ self.weights.get("head.weight", self.weights["embedding.weight"]).T

    def add_loss(self, name, total, count):
        if name in self.loss_weights:
            before = self.extra.get(name, (0, 0))
            self.extra[name] = before[0] + total, before[1] + count

    def look_ahead(self, x, batch):
        for ahead in range(1, self.model.mtp_depth + 1):
            name = f"mtp.depths.{0 if self.model.mtp_shared else ahead - 1}"
            embedded = self.weights["embedding.weight"][F.pad(batch["tokens"][:, ahead:], (0, ahead))]
            both = [self.norm(x, f"{name}.hidden_norm"), self.norm(embedded, f"{name}.token_norm")]
            x = self.block(torch.cat(both, -1) @ self.weights[f"{name}.mix"].T, f"{name}.block")
            mask = batch["loss_mask"][:, ahead:]
            if "document_ids" in batch:
                mask = mask * (batch["document_ids"][:, ahead:] == batch["document_ids"][:, :-ahead])
            logits = self.logits(self.norm(x, f"{name}.output_norm"))[:, :-ahead]
            self.add_loss(
                "mtp", *token_loss(logits, {"labels": batch["labels"][:, ahead:], "loss_mask": mask})
            )

    def layer(self, x, index):
        return self.block(x, f"layers.{index}")

    def block(self, x, name):
        for branch, part in ((self.attention, f"{name}.attention"), (self.mlp, f"{name}.mlp")):
            if self.model.norm_placement == "pre":
                x = x + branch(self.norm(x, f"{part}_norm"), part)
            else:
                x = self.norm(x + branch(x, part), f"{part}_norm")
        return x

    def norm(self, x, name):
        if self.model.norm == "layernorm":
            x = x - x.mean(-1, keepdim=True)
        x = x / (x.square().mean(-1, keepdim=True) + self.model.norm_eps).sqrt()
        gain = self.weights[f"{name}.weight"] + self.model.zero_centered_gain
        return x * gain + self.weights.get(f"{name}.bias", 0)

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def attention(self, x, name):
        model = self.model
        heads = self.linear(x, f"{name}.qkv").unflatten(-1, (-1, model.head_size))
        q, k, v = heads.split([model.num_heads, model.num_kv_heads, model.num_kv_heads], dim=2)
        return self.linear(self.attend(q, k, v, name).flatten(2), f"{name}.output")

    def attend(self, q, k, v, name):
        if self.model.positions == "rope":
            q, k = self.rotate(q), self.rotate(k)
        k, v = (t.repeat_interleave(q.shape[2] // t.shape[2], dim=2) for t in (k, v))
        visible = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).tril()
        if (documents := self.batch.get("document_ids")) is not None:
            visible = visible & (documents[:, None, :, None] == documents[:, None, None, :])
        scores = torch.einsum("bihd,bjhd->bhij", q, k) / math.sqrt(q.shape[-1])
        return torch.einsum("bhij,bjhd->bihd", scores.masked_fill(~visible, -math.inf).softmax(-1), v)

    def rotate(self, x):
        half = int(x.shape[-1] * self.model.rotary_fraction) // 2
        frequencies = self.model.rope_theta ** -(torch.arange(half, dtype=torch.float64) / half)
        turns = torch.exp(1j * self.positions[:, :, None, None] * frequencies)
        turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * turns
        return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], dim=-1)

    def mlp(self, x, name):
        if name in self.router_biases:
            return self.experts(x, name) + (
                self.mlp(x, f"{name}.shared") if self.model.shared_ffn_size else 0
            )
        return self.linear(self.activate(self.linear(x, f"{name}.up")), f"{name}.down")

    def experts(self, x, name):
        """Every expert computes every token, and those that were not chosen get the weight 0."""
        model, weights = self.model, self.weights
        logits = x @ weights[f"{name}.router.weight"].T
        scores = logits.softmax(-1) if model.router_score == "softmax" else logits.sigmoid()
        chosen = self.best(sinkhorn(logits) if model.sinkhorn else scores + self.router_biases[name])
        mix = scores * chosen / ((scores * chosen).sum(-1, keepdim=True) if model.normalize_top_k else 1)
        real = ~self.batch.get("padding_mask", torch.zeros(x.shape[:2], dtype=torch.bool))
        kept = self.admitted(chosen * real[..., None], mix) if model.capacity_factor else chosen
        mix, as_megatron = mix * kept, model.router_counts == "megatron"

        self.loads[name] = self.loads.get(name, 0) + (kept if as_megatron else chosen)[real].sum(0)
        chosen = self.best(scores) if as_megatron else chosen
        self.add_loss("router_z", logits[real].logsumexp(-1).square().sum(), real.sum())
        for rows in range(len(x)) if model.balance_loss_scope == "sequence" else [slice(None)]:
            shares = chosen[rows][real[rows]].double().mean(0) / model.top_k
            odds = (scores / scores.sum(-1, keepdim=True))[rows][real[rows]].mean(0)
            self.add_loss("balance", model.num_experts * (shares * odds).sum(), 1)

        inner = torch.einsum("bsh,efh->bsef", x, weights[f"{name}.up.weight"]) + weights.get(
            f"{name}.up.bias", 0
        )
        outputs = torch.einsum("bsef,ehf->bseh", self.activate(inner), weights[f"{name}.down.weight"])
        return ((outputs + weights.get(f"{name}.down.bias", 0)) * mix[..., None]).sum(-2)

    def best(self, scores):
        return F.one_hot(scores.topk(self.model.top_k).indices, self.model.num_experts).sum(-2)

    def admitted(self, chosen, mix):
        model, kept = self.model, torch.zeros_like(chosen)
        room = math.ceil(model.capacity_factor * chosen[..., 0].numel() * model.top_k / model.num_experts)
        turn = {"sequence": lambda at: at, "position": lambda at: at[::-1], "weight": lambda at: -mix[*at]}
        for expert in range(model.num_experts):
            queue = [(*at, expert) for at in chosen[..., expert].nonzero().tolist()]
            for at in sorted(queue, key=turn[model.drop_policy])[:room]:
                kept[at] = 1
        return kept

    def after_step(self):
        for name, loads in self.loads.items():
            self.router_biases[name] += self.model.router_bias_rate * (loads.double().mean() - loads).sign()
        self.loads = {}

    def activate(self, x):
        kind = self.model.activation
        x, factor = x.chunk(2, dim=-1) if kind.endswith("glu") else (x, 1)
        if kind in ("gelu", "geglu"):
            return x * (1 + torch.erf(x / math.sqrt(2))) / 2 * factor
        if kind == "gelu_tanh":
            return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
        if kind in ("silu", "swiglu"):
            return x * x.sigmoid() * factor
        return x.clamp(min=0) ** (2 if kind == "squared_relu" else 1)


def sinkhorn(logits):
    """Rows and columns are scaled in turn, until the columns' factors move by 1e-4 or less on average."""
    odds = logits.detach().flatten(0, 1).exp()
    columns, moved = torch.ones(odds.shape[1], dtype=odds.dtype), math.inf
    while moved > 1e-4:
        rows = 1 / (odds @ columns + 1e-8) / odds.shape[0]
        following = 1 / (rows @ odds + 1e-8) / odds.shape[1]
        columns, moved = following, (following - columns).abs().mean()
    return (rows[:, None] * odds * columns).view(logits.shape)


def token_loss(logits, batch, smoothing=0.0):
    losses = F.cross_entropy(
        logits.transpose(1, 2), batch["labels"], reduction="none", label_smoothing=smoothing
    )
    mask = batch["loss_mask"].double() * (batch["labels"] != -100)
    return (losses * mask).sum(), mask.sum()


def train_oracle(oracle, config, batches=global_batch):
    """`oracle` has leaf `weights` by logical name, `loss_weights` and `losses(batch)`."""
    section, weights = config.optimizer, oracle.weights
    trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
    decays = {name: weight.ndim > 1 and not name.endswith(".bias") for name, weight in trained.items()}
    groups = [
        {"params": [w], "weight_decay": section.weight_decay * decays[name]} for name, w in trained.items()
    ]
    if section.name == "adamw":
        optimizer = torch.optim.AdamW(groups, section.lr, section.betas, section.eps)
    else:
        optimizer = torch.optim.SGD(groups, section.lr, section.momentum)

    steps = []
    for number in range(1, config.train.steps + 1):
        parts = [oracle.losses(batch) for batch in microbatches(batches(number, config), config)]
        means = {
            name: sum(part[name][0] for part in parts) / (sum(part[name][1] for part in parts) or 1)
            for name in oracle.loss_weights
        }
        for weight in trained.values():
            weight.grad = torch.zeros_like(weight)
        trained_on = means
        if config.train.loss_mean == "microbatches":
            trained_on = {
                name: sum(p[name][0] / (p[name][1] or 1) for p in parts) / len(parts) for name in means
            }
        sum(oracle.loss_weights[name] * mean for name, mean in trained_on.items()).backward()
        gradients = {name: weight.grad.clone() for name, weight in trained.items()}
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), section.clip_grad or math.inf)
        optimizer.step()
        getattr(oracle, "after_step", lambda: None)()
        after = {name: weight.detach().clone() for name, weight in weights.items()}
        steps.append(Step({name: mean.item() for name, mean in means.items()}, norm.item(), gradients, after))
    return steps
