"""The requests of OpenAI's API. A parameter that is not here is refused, unless its value asks for nothing."""

from http import HTTPStatus
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, model_validator

_StopText = Annotated[str, StringConstraints(min_length=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
# Parameters that are not implemented, and the value of each that clients send when they do not use it.
_UNUSED = {
    "best_of": 1,
    "echo": False,
    "logprobs": False,
    "n": 1,
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
    "store": False,
}


class ApiError(Exception):
    """A request cannot be answered. `param` names the parameter at fault."""

    def __init__(self, message: str, param: str | None = None, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.param = param
        self.status = status

    def body(self) -> dict[str, Any]:
        """Returns the error in OpenAI's format."""
        error_type = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": error_type, "param": self.param, "code": None}}


class _Parameters(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class StreamOptions(_Parameters):
    include_usage: bool = False


class Request(_Parameters):
    """The parameters that both kinds of completion have."""

    model: str
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    """Not OpenAI's, but vLLM's and llama.cpp's. 0 and -1 turn it off."""
    frequency_penalty: _Penalty = 0
    presence_penalty: _Penalty = 0
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: _StopText | list[_StopText] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""
    """It only labels a request."""

    @model_validator(mode="before")
    @classmethod
    def _without_unused(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body

        def is_unused(name: str, value: Any) -> bool:
            unused = _UNUSED.get(name)
            return value is None or (value == unused and type(value) is type(unused))

        return {name: value for name, value in body.items() if not is_unused(name, value)}

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Validates a request's JSON, and raises `ApiError` for its first fault."""
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            fault = error.errors()[0]
            if not fault["loc"]:
                raise ApiError(fault["msg"]) from None
            param = str(fault["loc"][0])
            if fault["type"] == "extra_forbidden":
                raise ApiError(f"tunelet serve does not support {'.'.join(map(str, fault['loc']))}", param) from None
            raise ApiError(f"{param}: {fault['msg']}", param) from None

    @property
    def stop_texts(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class CompletionRequest(Request):
    """The body of `/v1/completions`."""

    prompt: str | Annotated[list[str], Field(min_length=1, max_length=1)]


class ChatRequest(Request):
    """The body of `/v1/chat/completions`."""

    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    """Not OpenAI's, but vLLM's and llama.cpp's. They override `data.templateArguments`."""
