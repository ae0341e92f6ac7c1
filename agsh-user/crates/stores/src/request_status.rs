//! The statuses that a request can have after `pending`.

use agsh_api::constants::PENDING;
use agsh_api::proto::CapabilityRequest;
use agsh_sys::clock;

pub const APPROVED: &str = "approved";
pub const REFUSED: &str = "refused";
pub const EXPIRED: &str = "expired";
pub const REVOKED: &str = "revoked";
const ABANDONED: &str = "abandoned";

/// Whether the request still waits for a decision, or has a grant in force.
pub fn is_open(request: &CapabilityRequest) -> bool {
    [PENDING, APPROVED].contains(&request.status.as_str())
}

/// Returns an open request with the status that it gets when its run ends.
pub fn closed(mut request: CapabilityRequest) -> CapabilityRequest {
    request.status = if request.status == PENDING { ABANDONED } else { EXPIRED }.into();
    request.until_unix_nano = request.until_unix_nano.min(clock::now_unix_nano());
    request
}
