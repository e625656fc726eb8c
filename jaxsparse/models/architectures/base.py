"""What a model family declares: its sizes, its module, and how its checkpoints are stored."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import flax.linen as nn

from jaxsparse.core.layout import Shape
from jaxsparse.models.architectures.settings import BlockSizes, Settings

HEAD = "lm_head"
"""The name of the output layer, if it has weights of its own."""


@dataclasses.dataclass(frozen=True)
class Config:
    """The sizes of a transformer. A family that needs more has a subclass.

    Attributes:
        vocab: The number of tokens.
        positions: The most tokens in a sequence.
        width: The features of the residual stream.
        depth: The number of blocks.
        heads: The query heads of a block.
        key_heads: Its key and value heads.
        head_size: The features of a head.
        mlp_width: The hidden units of a block's MLP.
        epsilon: That of the norms.
        tied: Whether the embedding is the output layer too.
        blocks: The sizes of each block of a shrunk model, in place of those above.
    """

    vocab: int
    positions: int
    width: int
    depth: int
    heads: int
    key_heads: int
    head_size: int
    mlp_width: int
    _: dataclasses.KW_ONLY
    epsilon: float = 1e-5
    tied: bool = True
    blocks: tuple[BlockSizes, ...] = ()

    def block(self, index: int) -> Self:
        """The config of one block."""
        if not self.blocks:
            return self
        heads, key_heads, mlp_width = self.blocks[index]
        return dataclasses.replace(
            self, heads=heads, key_heads=key_heads, mlp_width=mlp_width, blocks=()
        )

    def with_blocks(self, indices: Sequence[int]) -> Self:
        """The config of a model that has only these blocks."""
        blocks = tuple(self.blocks[index] for index in indices) if self.blocks else ()
        return dataclasses.replace(self, depth=len(indices), blocks=blocks)


class Transformer(nn.Module):
    """A family's Flax module. Its submodules have the names that its checkpoints use.

    A language model's `module(ids)` maps token ids `(batch, length)` to logits, or with
    `head=False` to the last activations. With `cache=` and `position=`, the ids start at that
    position, and it returns the result for the last of them and the new cache.
    """

    config: Config


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """All that loading, pruning and saving need to know of a family.

    Attributes:
        module: The Flax module.
        defaults: For each `model_type`, what `transformers` assumes where `config.json` is silent.
        read_config: Makes the module's config. It raises an `InputError` for a setting that the
            module would not obey.
        depth_key: The entry of `config.json` that counts the blocks.
        block_settings: From a config and the old `config.json`, the other entries that must
            follow the blocks that remain.
        write_config: From a shrunk model's config and the old `config.json`, one that
            `transformers` loads, or None if no such file can describe the sizes.
        can_lose_heads: Whether other programs run the model of this config with fewer heads. All
            take another `mlp_width`.
        block_sizes: From the shapes of a block's params, by their paths within it, and the size of
            a head: what the block has left.
        runs_empty_branches: Whether a block may have no heads, or no MLP units.
        embedding: The path of the token embedding's layer.
        block: The path of a block, with `{}` for its index.
        values: The path, within a block, of the layer that computes attention's values.
        attention_output: That of the layer whose result attention adds to the residual stream.
        mlp_output: The same for the MLP.
        output_norm: That of the norm that ends a post-norm block.
        prefix: What the names of stored tensors may start with.
        buffers: How the names of stored tensors end that are no params, and are ignored.
        dropped: How the names of stored tensors start that are neither read nor written.
        stores_in_out: Whether the blocks' matrices are stored as Flax has them, and not as
            PyTorch's `(out, in)`.
    """

    module: type[Transformer]
    defaults: Mapping[str, Mapping[str, Any]]
    read_config: Callable[[Settings], Config]
    depth_key: str
    block_settings: Callable[[Any, dict[str, Any]], dict[str, Any]] = lambda *_: {}
    write_config: Callable[[Any, dict[str, Any]], dict[str, Any] | None] = lambda *_: None
    can_lose_heads: Callable[[Any], bool] = lambda _: False
    block_sizes: Callable[[Mapping[str, Shape], int], BlockSizes]
    runs_empty_branches: bool = False
    embedding: str
    block: str
    values: str
    attention_output: str
    mlp_output: str
    output_norm: str | None = None
    prefix: str
    buffers: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    stores_in_out: bool = False
