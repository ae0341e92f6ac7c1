//! The allowlist for Anthropic's Messages API. The names come from Anthropic's Python SDK 2.25.

use crate::json_shape::{Fields, Shape};

static ANY_BLOCK: Fields = Fields { data: "cache_control", ..Fields::NONE };
const BLOCK: Fields = Fields { base: Some(&ANY_BLOCK), ..Fields::NONE };
static TEXT: Fields = Fields { scalars: "text", data: "citations parsed_output", ..BLOCK };
static TEXTS: Shape = Shape::StringOr(&Shape::Scalar, &Shape::List(&Shape::Typed(&[("text", &TEXT)])));
/// The content of a picture or a document. The sources `url` and `file` are left out, since the provider would fetch them.
static SOURCE: Shape = Shape::Typed(&[
    ("base64", &Fields::scalars("data media_type")),
    ("text", &Fields::scalars("data media_type")),
    ("content", &Fields { shaped: &[("content", &TEXTS)], ..Fields::NONE }),
]);
static IMAGE: Fields = Fields { data: "transformations", shaped: &[("source", &SOURCE)], ..BLOCK };
static DOCUMENT: Fields =
    Fields { scalars: "context title", data: "citations", shaped: &[("source", &SOURCE)], ..BLOCK };
static SEARCH_RESULT: Fields =
    Fields { scalars: "source title", data: "citations", shaped: &[("content", &TEXTS)], ..BLOCK };
static RESULT_CONTENT: Shape = Shape::StringOr(
    &Shape::Scalar,
    &Shape::List(&Shape::Typed(&[
        ("text", &TEXT),
        ("image", &IMAGE),
        ("document", &DOCUMENT),
        ("search_result", &SEARCH_RESULT),
        ("tool_reference", &Fields { scalars: "tool_name", ..BLOCK }),
    ])),
);
static TOOL_CHANGE: Fields = Fields {
    shaped: &[(
        "tool",
        &Shape::Typed(&[
            ("tool_reference", &Fields::scalars("name")),
            ("tool_definition", &Fields { shaped: &[("definition", &TOOL)], ..Fields::NONE }),
        ]),
    )],
    ..BLOCK
};
static CONTENT: Shape = Shape::StringOr(
    &Shape::Scalar,
    &Shape::List(&Shape::Typed(&[
        ("text", &TEXT),
        ("image", &IMAGE),
        ("document", &DOCUMENT),
        ("search_result", &SEARCH_RESULT),
        ("thinking", &Fields { scalars: "signature thinking", ..BLOCK }),
        ("redacted_thinking", &Fields { scalars: "data", ..BLOCK }),
        ("compaction", &Fields { scalars: "content encrypted_content signature", ..BLOCK }),
        ("tool_addition", &TOOL_CHANGE),
        ("tool_removal", &TOOL_CHANGE),
        (
            "tool_use",
            &Fields {
                scalars: "id name toolset_name",
                data: "input",
                shaped: &[("caller", &Shape::Typed(&[("direct", &Fields::NONE)]))],
                ..BLOCK
            },
        ),
        (
            "tool_result",
            &Fields {
                scalars: "is_error status tool_use_id toolset_name",
                shaped: &[("content", &RESULT_CONTENT)],
                ..BLOCK
            },
        ),
    ])),
);
static MESSAGE: Fields =
    Fields { scalars: "clear_at role", data: "output_config", shaped: &[("content", &CONTENT)], ..Fields::NONE };

static CLIENT_TOOL: Fields = Fields {
    scalars: "defer_loading description display_height_px display_number display_width_px eager_input_streaming \
              enable_zoom max_characters name strict",
    data: "allowed_callers input_examples input_schema",
    ..BLOCK
};
/// The allowed tools, which are those that the client runs.
static TOOL: Shape = Shape::Typed(&[
    ("", &CLIENT_TOOL),
    ("custom", &CLIENT_TOOL),
    ("bash_20250124", &CLIENT_TOOL),
    ("computer_20250124", &CLIENT_TOOL),
    ("computer_20251124", &CLIENT_TOOL),
    ("memory_20250818", &CLIENT_TOOL),
    ("text_editor_20250124", &CLIENT_TOOL),
    ("text_editor_20250429", &CLIENT_TOOL),
    ("text_editor_20250728", &CLIENT_TOOL),
]);

/// The fields of a request for a message, or for the number of its tokens. Compaction by the provider is left out,
/// since its tokens are not in the answer's usage.
pub static REQUEST: Fields = Fields {
    scalars: "inference_geo max_tokens model service_tier speed stream temperature top_k top_p",
    data: "cache_control diagnostics metadata output_config output_format stop_sequences thinking tool_choice",
    shaped: &[
        ("context_management", &Shape::Object(&Fields { shaped: &[("edits", &CONTEXT_EDITS)], ..Fields::NONE })),
        ("messages", &Shape::List(&Shape::Object(&MESSAGE))),
        ("system", &TEXTS),
        ("tools", &Shape::List(&TOOL)),
    ],
    ..Fields::NONE
};
static CONTEXT_EDITS: Shape = Shape::List(&Shape::Typed(&[
    ("clear_thinking_20251015", &Fields { data: "keep", ..Fields::NONE }),
    (
        "clear_tool_uses_20250919",
        &Fields { data: "clear_at_least clear_tool_inputs exclude_tools keep trigger", ..Fields::NONE },
    ),
]));
