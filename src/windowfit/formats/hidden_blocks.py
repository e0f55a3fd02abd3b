"""Hidden calls in the formats whose reply is one message of indexed blocks: Anthropic Messages and Converse."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Self

from windowfit.formats.hidden_calls import HiddenCall, ModelOutput, ResponseFilter, compute_digest
from windowfit.formats.json_fields import Json


class BlockFilter(ResponseFilter):
    def __init__(self, hidden_name: str, request_fields: Json, previous: Self | None) -> None:
        super().__init__(hidden_name, request_fields, previous)
        self._blocks: dict[int, Json] = {}
        """The blocks of this round by their index. In a stream, `_deltas` completes them."""
        self._deltas: dict[int, list[Json]] = defaultdict(list)
        self._client_indexes: dict[int, int] = {}
        self._client_blocks: list[Json] = list(previous._client_blocks) if previous else []

    def build_output(self) -> ModelOutput:
        blocks = [self._assemble_block(block, self._deltas[index]) for index, block in self._blocks.items()]
        blocks = [block for block in blocks if "text" not in block or block["text"].strip()]  # Empty text is refused.
        calls = [call for call in map(self._parse_call, blocks) if call and call.name == self._hidden_name]
        digests = [compute_digest(key) for key in map(self.get_block_key, blocks) if key]
        return ModelOutput(calls, [{"role": "assistant", "content": blocks}], digests)

    @staticmethod
    @abstractmethod
    def get_block_key(block: Json) -> str:
        """Return what identifies a text or reasoning block when a client sends it back, or an empty string."""

    @abstractmethod
    def _parse_call(self, block: Json) -> HiddenCall | None:
        """Return the call in `block`, unless it has none or the provider answers it."""

    @abstractmethod
    def _assemble_block(self, block: Json, deltas: Sequence[Json]) -> Json: ...

    def _add_block(self, index: int, block: Json) -> None:
        self._blocks[index] = block
        call = self._parse_call(block)
        if not (call and self._record_call(call.name)):
            self._client_indexes[index] = len(self._client_blocks)
            self._client_blocks.append(block)

    def _filter_blocks(self, blocks: Sequence[Json]) -> list[Json]:
        for index, block in enumerate(blocks):
            self._add_block(index, block)
        return self._client_blocks

    def _reindex_event(self, payload: Json, index_key: str) -> list[Json]:
        """Return `payload` with the index that the client knows its block by, or nothing if the block is hidden."""
        client_index = self._client_indexes.get(payload[index_key])
        return [] if client_index is None else [payload | {index_key: client_index}]


def take_leading_blocks(
    messages: list[Json], position: int, output: ModelOutput, get_block_key: Callable[[Json], str]
) -> list[Json]:
    """Remove the blocks of `output` from the start of `messages[position]`, and return them.

    The client's reply has the blocks of all its rounds, but the provider verifies the thinking of each round apart.
    """
    blocks = messages[position].get("content")
    if not isinstance(blocks, list):
        return []
    count = 0
    remaining_digests = list(output.block_digests)  # A later round may have an equal block.
    for block in blocks[:-1]:
        digest = compute_digest(get_block_key(block))
        if digest not in remaining_digests:
            break
        remaining_digests.remove(digest)
        count += 1
    messages[position] = messages[position] | {"content": blocks[count:]}
    return blocks[:count]
