//! Takes changes back. [`plan`] chooses the steps without changing anything, and [`apply`] carries them out.

mod execute;
mod observe;
mod planner;
mod select;
mod step;

pub use crate::undo::execute::{apply, apply_and_record};
pub use crate::undo::planner::plan;
pub use crate::undo::select::{EarlierUndos, Undo, earlier_undos};
pub use crate::undo::step::{Left, Plan, Reason, Step};
