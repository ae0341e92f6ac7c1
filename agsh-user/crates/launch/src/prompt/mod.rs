//! The prompt with which the person at a run's terminal answers its requests.

mod keys;
mod layout;
mod question;
pub(crate) mod screen;
pub(crate) mod state;

pub use crate::prompt::question::{Answer, Attendance, Question, Questions};
