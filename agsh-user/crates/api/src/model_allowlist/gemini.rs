//! The allowlist for the Gemini API. The names come from Google's Python SDK 3.12. The API also takes each in camel case.

use crate::json_shape::{Fields, Shape};

/// The only form of a picture or a file. `file_data` is left out, since the provider would fetch it.
static BLOB: Shape = Shape::Object(&Fields::scalars("data display_name mime_type"));
static FUNCTION_RESPONSE: Fields = Fields {
    scalars: "id name scheduling will_continue",
    data: "response",
    shaped: &[("parts", &Shape::List(&Shape::Object(&Fields { shaped: &[("inline_data", &BLOB)], ..Fields::NONE })))],
    ..Fields::NONE
};
static PART: Fields = Fields {
    scalars: "text thought thought_signature",
    data: "media_resolution video_metadata",
    shaped: &[
        ("function_call", &Shape::Object(&Fields { scalars: "id name", data: "args", ..Fields::NONE })),
        ("function_response", &Shape::Object(&FUNCTION_RESPONSE)),
        ("inline_data", &BLOB),
    ],
    ..Fields::NONE
};
static CONTENT: Shape = Shape::Object(&Fields {
    scalars: "role",
    shaped: &[("parts", &Shape::List(&Shape::Object(&PART)))],
    ..Fields::NONE
});
static DECLARATION: Shape = Shape::Object(&Fields {
    scalars: "behavior description name",
    data: "parameters parameters_json_schema response response_json_schema",
    ..Fields::NONE
});
/// The only allowed tools are functions, which the client runs.
static TOOL: Shape =
    Shape::Object(&Fields { shaped: &[("function_declarations", &Shape::List(&DECLARATION))], ..Fields::NONE });
static GENERATION_CONFIG: Fields = Fields {
    scalars: "candidate_count frequency_penalty logprobs max_output_tokens media_resolution presence_penalty \
              response_logprobs response_mime_type seed temperature top_k top_p",
    data: "image_config response_json_schema response_modalities response_schema speech_config stop_sequences \
           thinking_config",
    ..Fields::NONE
};

/// The fields of a request for content, or for the number of its tokens.
pub static REQUEST: Fields = Fields {
    scalars: "service_tier store",
    data: "labels safety_settings",
    shaped: &[
        ("contents", &Shape::List(&CONTENT)),
        ("generation_config", &Shape::Object(&GENERATION_CONFIG)),
        ("system_instruction", &CONTENT),
        ("tool_config", &Shape::Object(&Fields { data: "function_calling_config", ..Fields::NONE })),
        ("tools", &Shape::List(&TOOL)),
    ],
    ..Fields::NONE
};
