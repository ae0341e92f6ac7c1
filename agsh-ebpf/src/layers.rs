//! Finds which of a table's layers hold for the current thread.

use agsh_common::layers::FIRST_SWITCH;
use agsh_common::table::Table;

use crate::{marks, switches};

/// Returns a bit for each rule of `[[programs]]` that the thread is under, and for each switch that is thrown.
#[inline(always)]
pub fn active(table: &Table, run: u64) -> u16 {
    if table.flags & Table::HAS_LAYERS == 0 {
        return 0;
    }
    u16::from(marks::current(run).programs()) | thrown(table, run)
}

/// Like [`active`], but only the switches.
#[inline(always)]
pub fn thrown(table: &Table, run: u64) -> u16 {
    if table.flags & Table::HAS_SWITCHES == 0 { 0 } else { u16::from(switches::thrown(run)) << FIRST_SWITCH }
}
