//! The allowlists for requests to a model, one for each protocol. Any other content might make the provider access the
//! network for the run, run a tool, switch models, read data stored under the API key, or keep working unmetered.

pub mod anthropic;
pub mod gemini;
pub mod openai;
