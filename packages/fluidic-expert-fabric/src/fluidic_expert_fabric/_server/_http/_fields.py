"""What the APIs' requests have in common. Unknown fields pass, and null is the same as leaving a field out."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from fluidic_expert_fabric._server._request import MOST_ITEMS, Chat, Json, Refusal, Request, Sampling, containers_in

T = TypeVar("T")
# Or pydantic would list the faults of all items.
Many = Annotated[list[T], Field(max_length=MOST_ITEMS, fail_fast=True)]
Count = Annotated[int, Field(ge=0)]
Likeliest = Annotated[int, Field(ge=0, le=20)]
Name = Annotated[str, Field(pattern=r"^[\w.:/-]+$", max_length=256)]
Stop = Annotated[str, Field(max_length=256)]
Stops = Annotated[list[Stop], Field(max_length=64)]
_MOST_VALUES = 100_000
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


class Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: each for key, each in given.items() if each is not None} if isinstance(given, dict) else given

    @classmethod
    def of(cls, given: Any, *place: str | int) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as errors:
            # Of a union's complaints, the one that got furthest.
            error = max(errors.errors(include_url=False, include_input=False), key=lambda each: len(each["loc"]))
            steps = [str(each) for each in (*place, *error["loc"]) if "[" not in str(each)]
            param = ".".join(steps)[:200] or None
            raise Refusal(f"{param or 'The body'}: {error['msg']}. Correct it.", param=param) from None


class Body(Fields):
    """The settings of all APIs, with those that other servers have added.

    Attributes:
        unsupported: fields that would change the answer, each with the values at which it does not, beside empty ones.
    """

    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
        **dict.fromkeys(("grammar", "json_schema", "use_beam_search", "bad_words", "allowed_token_ids"), ()),
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"), ()),
        **dict.fromkeys(("chat_template", "prompt_logprobs", "include_stop_str_in_output", "moderation"), ()),
        "truncate_prompt_tokens": (),
        **dict.fromkeys(("typical_p", "tfs_z"), (1,)),
    }
    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    repeat_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    seed: int | None = None
    min_tokens: Count = 0
    stop_token_ids: Annotated[list[int], Field(max_length=256)] = Field(default_factory=list)
    ignore_eos: bool = False
    chat_template_kwargs: Json = Field(default_factory=dict)

    @classmethod
    def parsed(cls, body: bytes) -> Self:
        try:
            given = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise Refusal(f"The body is not JSON in UTF-8 with at most 200 levels ({error}). Correct it.") from None
        _check_values(given)
        for name, neutral in cls.unsupported.items() if isinstance(given, dict) else ():
            if given.get(name) and given[name] not in neutral:
                raise Refusal(f"This server cannot honour {name} in this API. Leave it out.", param=name)
        return cls.of(given)

    def request(self) -> Request:
        raise NotImplementedError

    def asking(self, prompts: Sequence[Chat | str | list[int]], stop: str | list[str], **more: Any) -> Request:
        sampling = Sampling(
            self.temperature, self.top_p, self.top_k, self.min_p, self.repetition_penalty or self.repeat_penalty,
            self.presence_penalty, self.frequency_penalty, self.logit_bias, self.seed,
        )  # fmt: skip
        stops = list(filter(None, [stop] if isinstance(stop, str) else stop))
        ends = {"min_tokens": self.min_tokens, "stop_ids": self.stop_token_ids, "ignore_eos": self.ignore_eos}
        return Request(prompts, sampling, stop=stops, **ends, **more)  # type: ignore[arg-type]

    def template_variables(self, effort: str | None, thinks: bool | None = None) -> Json:
        """Under the names that the families' templates have for them."""
        thinks = False if effort == "none" else thinks
        switches = {} if thinks is None else {"enable_thinking": thinks, "thinking": thinks}
        return (
            switches | ({"reasoning_effort": effort} if effort and effort != "none" else {}) | self.chat_template_kwargs
        )


def _check_values(given: Any) -> None:
    """Only lists of numbers, which are token ids, may be longer."""
    count = 0
    for container in containers_in(given):
        values = container.values() if isinstance(container, dict) else container
        count += 1 + (0 if isinstance(container, list) and {*map(type, values)} == {int} else len(container))
        if count > _MOST_VALUES:
            raise Refusal(f"The body has more than {_MOST_VALUES} values. Shorten it.")
        if any(type(each) is float and math.isinf(each) for each in values):
            raise Refusal("The body has a number that is too large for a float. Correct it.")


class Effort(Fields):
    effort: str | None = None
    enabled: bool | None = None


class Function(Fields):
    name: Name
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    strict: bool = False

    def tool(self) -> Json:
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function | ({"strict": True} if self.strict else {})}


def text_of(content: str | Sequence[Json], place: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content:
        if (key := _TEXT_PARTS.get(kind := str(part.get("type")))) is None:
            raise Refusal(f"{place} has a part of the type {kind[:50]}, but the model reads only text. Leave it out.")
        if not isinstance(text := part.get(key), str):
            raise Refusal(f"{place} has a part whose {key} is no string. Correct it.")
        texts.append(text)
    return "\n".join(texts)


def call_of(id: str, name: str, arguments: str | Json) -> Json:
    """A past call, as templates take it."""
    try:
        parsed = from_json(arguments or "{}", allow_inf_nan=False) if isinstance(arguments, str) else arguments
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise Refusal(f"The arguments of a past call of {name} are not a JSON object. Correct them.")
    return {"id": id, "type": "function", "function": {"name": name, "arguments": parsed}}


def schema_of(format: Json, place: str) -> Json | None:
    """From a format in any of the three APIs' forms."""
    kind, inner = format.get("type", "text"), format.get("json_schema") or format
    schema = inner.get("schema") if isinstance(inner, dict) else None
    if kind == "text":
        return None
    if kind in ("json_object", "json_schema") and isinstance(schema, dict):
        return schema
    if kind == "json_object":
        return {"type": "object"}
    raise Refusal(f"{place} must have the type text or json_object, or json_schema with a schema.", param=place)
