//! The allowlist for OpenAI's protocol. The names come from OpenAI's Python SDK 3.76, unless a comment names another
//! source.

use serde_json::Value;

use crate::json_shape::{Fields, Shape};

/// `cache_control` is for Anthropic's models behind a gateway.
static ANY_PART: Fields = Fields { data: "cache_control prompt_cache_breakpoint", ..Fields::NONE };
const PART: Fields = Fields { base: Some(&ANY_PART), ..Fields::NONE };
/// `parsed` is what the SDK's `parse` adds to an answer.
static TEXT: Fields =
    Fields { scalars: "text", data: "logprobs parsed", shaped: &[("annotations", &ANNOTATIONS)], ..PART };
static ANNOTATIONS: Shape = Shape::List(&Shape::Typed(&[(
    "url_citation",
    &Fields { scalars: "end_index start_index title url", data: "url_citation", ..Fields::NONE },
)]));
static LINK: Shape = Shape::StringOr(
    &Shape::DataUrl,
    &Shape::Object(&Fields { scalars: "detail format", shaped: &[("url", &Shape::DataUrl)], ..Fields::NONE }),
);
static FILE: Fields = Fields {
    scalars: "detail filename",
    shaped: &[("file_data", &Shape::Inline), ("file_url", &Shape::DataUrl)],
    ..PART
};
static INPUT_AUDIO: Fields = Fields { scalars: "format", shaped: &[("data", &Shape::Inline)], ..Fields::NONE };
static AUDIO: Fields =
    Fields { shaped: &[("input_audio", &Shape::Object(&INPUT_AUDIO)), ("audio_url", &LINK)], ..PART };
static IMAGE: Fields = Fields { scalars: "detail", shaped: &[("image_url", &LINK)], ..PART };
static PARTS: Shape = Shape::Typed(&[
    ("text", &TEXT),
    ("input_text", &TEXT),
    ("output_text", &TEXT),
    ("reasoning_text", &TEXT),
    ("summary_text", &TEXT),
    ("refusal", &Fields { scalars: "refusal", ..PART }),
    ("image_url", &IMAGE),
    ("input_image", &IMAGE),
    ("input_audio", &AUDIO),
    ("file", &Fields { shaped: &[("file", &Shape::Object(&FILE))], ..PART }),
    ("input_file", &FILE),
    // Codex's messages between agents.
    ("encrypted_content", &Fields::scalars("encrypted_content")),
    // vLLM.
    ("audio_url", &AUDIO),
    ("video_url", &Fields { shaped: &[("video_url", &LINK)], ..PART }),
    // The reasoning of Anthropic's and Mistral's models, which a client sends back.
    ("thinking", &Fields { scalars: "signature", data: "thinking", ..PART }),
]);
static CONTENT: Shape = Shape::StringOr(&Shape::Scalar, &Shape::List(&PARTS));

/// A tool's definition. `chat/completions` nests it in an object, and `responses` puts its fields next to `type`.
static DEFINITION: Fields = Fields {
    scalars: "defer_loading description name strict",
    data: "allowed_callers cache_control format output_schema parameters",
    ..Fields::NONE
};
static FUNCTION: Fields = Fields {
    shaped: &[("function", &Shape::Object(&DEFINITION)), ("custom", &Shape::Object(&DEFINITION))],
    base: Some(&DEFINITION),
    ..Fields::NONE
};
static FUNCTIONS: Shape = Shape::List(&Shape::Typed(&[("function", &FUNCTION), ("custom", &FUNCTION)]));
/// The only allowed environment of a shell tool. Any other is a container that the provider runs.
static LOCAL: Shape = Shape::Typed(&[("local", &Fields { data: "skills", ..Fields::NONE })]);
/// The allowed tools, which are those that the client runs. `tool_search` searches only the tools in the request.
static TOOLS: Shape = Shape::List(&Shape::Typed(&[
    ("function", &FUNCTION),
    ("custom", &FUNCTION),
    ("namespace", &Fields { scalars: "description name", shaped: &[("tools", &FUNCTIONS)], ..Fields::NONE }),
    ("apply_patch", &DEFINITION),
    ("local_shell", &Fields::NONE),
    (
        "shell",
        &Fields { data: "allowed_callers", shaped: &[("environment", &LOCAL)], needs: "environment", ..Fields::NONE },
    ),
    ("tool_search", &Fields { scalars: "description execution", data: "parameters", ..Fields::NONE }),
]));
static TOOL_CHOICE: Shape = Shape::StringOr(
    &Shape::Scalar,
    &Shape::Typed(&[
        ("function", &FUNCTION),
        ("custom", &FUNCTION),
        ("apply_patch", &Fields::NONE),
        ("shell", &Fields::NONE),
        (
            "allowed_tools",
            &Fields {
                shaped: &[("allowed_tools", &Shape::Object(&ALLOWED_TOOLS))],
                base: Some(&ALLOWED_TOOLS),
                ..Fields::NONE
            },
        ),
    ]),
);
static ALLOWED_TOOLS: Fields = Fields { scalars: "mode", shaped: &[("tools", &TOOLS)], ..Fields::NONE };

/// Codex adds `encrypted_content` and its own metadata to most items.
static ANY_ITEM: Fields = Fields {
    scalars: "call_id created_by encrypted_content id name namespace status",
    data: "internal_chat_message_metadata_passthrough",
    shaped: &[("caller", &Shape::Typed(&[("direct", &Fields::NONE)]))],
    ..Fields::NONE
};
const ITEM: Fields = Fields { base: Some(&ANY_ITEM), ..Fields::NONE };
static MESSAGE_ITEM: Fields =
    Fields { scalars: "phase role", shaped: &[("content", &CONTENT)], needs: "content", ..ITEM };
static OUTPUT_ITEM: Fields = Fields { shaped: &[("output", &CONTENT)], needs: "output", ..ITEM };
static TOOLS_ITEM: Fields = Fields { scalars: "execution role", shaped: &[("tools", &TOOLS)], needs: "tools", ..ITEM };
static ENCRYPTED_ITEM: Fields = Fields { needs: "encrypted_content", ..ITEM };
static ITEMS: Shape = Shape::List(&Shape::Typed(&[
    ("", &MESSAGE_ITEM),
    ("message", &MESSAGE_ITEM),
    ("additional_tools", &TOOLS_ITEM),
    ("apply_patch_call", &Fields { data: "operation", needs: "operation", ..ITEM }),
    ("apply_patch_call_output", &Fields { scalars: "output", needs: "call_id", ..ITEM }),
    ("compaction", &ENCRYPTED_ITEM),
    ("compaction_trigger", &ITEM),
    ("configuration_update", &Fields { data: "reasoning text", ..ITEM }),
    ("custom_tool_call", &Fields { scalars: "input", needs: "input", ..ITEM }),
    ("custom_tool_call_output", &OUTPUT_ITEM),
    (
        "function_call",
        &Fields { scalars: "arguments", data: "encrypted_function_args parsed_arguments", needs: "arguments", ..ITEM },
    ),
    ("function_call_output", &OUTPUT_ITEM),
    ("local_shell_call", &Fields { data: "action", needs: "action", ..ITEM }),
    ("local_shell_call_output", &OUTPUT_ITEM),
    (
        "reasoning",
        &Fields { shaped: &[("content", &CONTENT), ("summary", &CONTENT)], needs: "content encrypted_content", ..ITEM },
    ),
    ("shell_call", &Fields { data: "action", shaped: &[("environment", &LOCAL)], needs: "action", ..ITEM }),
    ("shell_call_output", &Fields { scalars: "max_output_length", data: "output", needs: "output", ..ITEM }),
    ("tool_search_call", &Fields { scalars: "execution", data: "arguments", needs: "arguments", ..ITEM }),
    ("tool_search_output", &TOOLS_ITEM),
    // Codex.
    (
        "agent_message",
        &Fields { scalars: "author recipient", shaped: &[("content", &CONTENT)], needs: "content", ..ITEM },
    ),
    ("context_compaction", &ITEM),
]));

static CALLED_FUNCTION: Shape =
    Shape::Object(&Fields { scalars: "input name", data: "arguments parsed_arguments", ..Fields::NONE });
/// Gemini's signature of its reasoning is in `extra_content`, and comes back with the call.
static CALL: Fields = Fields {
    scalars: "id index thought_signature",
    data: "cache_control extra_content provider_specific_fields",
    shaped: &[("function", &CALLED_FUNCTION), ("custom", &CALLED_FUNCTION)],
    ..Fields::NONE
};
/// A message of `chat/completions`. Servers put reasoning in different fields, and clients send it back unchanged.
static MESSAGE: Fields = Fields {
    scalars: "encrypted_content name partial prefix reasoning reasoning_content reasoning_opaque reasoning_text refusal \
              role tool_call_id",
    data: "cache_control extra_content parsed provider_specific_fields reasoning_details thinking_blocks",
    shaped: &[
        ("annotations", &ANNOTATIONS),
        ("content", &CONTENT),
        ("function_call", &CALLED_FUNCTION),
        ("tool_calls", &Shape::List(&Shape::Typed(&[("", &CALL), ("function", &CALL), ("custom", &CALL)]))),
    ],
    ..Fields::NONE
};
static MESSAGES: Shape = Shape::List(&Shape::Object(&MESSAGE));

/// Whether the gateway allows this field in a message of `chat/completions`.
pub(crate) fn is_allowed_in_message(name: &str, value: &Value) -> bool {
    MESSAGE.allows(name, value)
}

/// Whether the gateway allows this field in an item of a message's `tool_calls`.
pub(crate) fn is_allowed_in_call(name: &str, value: &Value) -> bool {
    CALL.allows(name, value)
}

/// The fields common to all routes that generate text. The scalars from `cache_prompt` on, and the data from
/// `chat_template_kwargs` on, are options of other servers, such as vLLM, llama.cpp and Ollama.
static ANY_GENERATION: Fields = Fields {
    scalars: "frequency_penalty logprobs max_tokens model n parallel_tool_calls presence_penalty prompt_cache_key \
              prompt_cache_retention safety_identifier seed service_tier store stream temperature top_logprobs top_p user \
              cache_prompt enable_thinking include_reasoning keep_alive min_p min_tokens repeat_penalty repetition_penalty \
              session_id think tool_stream top_k",
    data: "logit_bias metadata reasoning response_format stop stream_options \
           chat_template_kwargs cache_control options stop_token_ids tags thinking usage",
    shaped: &[
        ("prompt_cache_options", &Shape::Object(&Fields::scalars("mode prewarm ttl"))),
        ("tool_choice", &TOOL_CHOICE),
        ("tools", &TOOLS),
    ],
    ..Fields::NONE
};
const GENERATION: Fields = Fields { base: Some(&ANY_GENERATION), ..Fields::NONE };
/// Input given as text or as token ids.
static TEXTS: Shape = Shape::StringOr(&Shape::Scalar, &Shape::List(&Shape::Tokens));

/// The allowed routes, each with its allowed fields.
pub static ROUTES: [(&str, Fields); 4] = [
    (
        "/chat/completions",
        Fields {
            scalars: "max_completion_tokens reasoning_effort verbosity",
            data: "modalities",
            shaped: &[
                ("audio", &Shape::Object(&Fields::scalars("format voice"))),
                ("function_call", &Shape::StringOr(&Shape::Scalar, &CALLED_FUNCTION)),
                ("functions", &Shape::List(&Shape::Object(&DEFINITION))),
                ("messages", &MESSAGES),
                (
                    "prediction",
                    &Shape::Typed(&[("content", &Fields { shaped: &[("content", &CONTENT)], ..Fields::NONE })]),
                ),
            ],
            ..GENERATION
        },
    ),
    ("/completions", Fields { scalars: "best_of echo suffix", shaped: &[("prompt", &TEXTS)], ..GENERATION }),
    (
        "/responses",
        Fields {
            scalars: "instructions max_output_tokens max_tool_calls truncation",
            // Codex sends `client_metadata`.
            data: "access_programs client_metadata context_management include text",
            shaped: &[("input", &Shape::StringOr(&Shape::Scalar, &ITEMS))],
            ..GENERATION
        },
    ),
    (
        "/embeddings",
        Fields {
            scalars: "dimensions encoding_format input_type model user",
            shaped: &[("input", &TEXTS)],
            ..Fields::NONE
        },
    ),
];
