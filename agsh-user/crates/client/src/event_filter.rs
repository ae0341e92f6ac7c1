//! The flags that choose events by their time, their user and their run's labels.

use agsh_api::proto::TailRequest;
use agsh_launch::parse_label;
use agsh_policy::limits::parse_seconds;
use agsh_sys::clock;
use anyhow::ensure;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

#[derive(clap::Args, Default)]
pub struct RunFilter {
    /// Only from this time on: how long ago, such as `2h`, or a date with an optional time and offset.
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<i64>,
    /// Only before this time.
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<i64>,
    /// Only this user's, by name or uid.
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Only runs with this label. Can be repeated.
    #[arg(long, visible_alias = "scope", value_name = "KEY:VALUE", value_parser = parse_label)]
    label: Vec<(String, String)>,
}

impl RunFilter {
    pub(crate) fn to_request(&self) -> anyhow::Result<TailRequest> {
        let request = TailRequest {
            since_unix_nano: self.since.unwrap_or(0),
            until_unix_nano: self.until.unwrap_or(0),
            user: self.user.clone().unwrap_or_default(),
            labels: self.label.iter().cloned().collect(),
            ..TailRequest::default()
        };
        ensure!(request.labels.len() == self.label.len(), "--label gives one key twice, and no run has both");
        Ok(request)
    }
}

/// Returns nanoseconds since the Unix epoch, and never zero. A time without an offset is local.
fn parse_time(text: &str) -> Result<i64, String> {
    let text = text.trim();
    let local = || TimeZone::system().to_timestamp(text.parse::<DateTime>()?);
    let ago = |seconds: u64| i128::from(clock::now_unix_nano()) - i128::from(seconds) * 1_000_000_000;
    let nanos = text
        .parse::<Timestamp>()
        .or_else(|_| local())
        .map(Timestamp::as_nanosecond)
        .or_else(|_| parse_seconds(text).map(ago));
    let nanos = nanos.map_err(|_| "write a time such as 2h, 7d, 2027-01-31 or 2027-01-31T08:00Z")?;
    Ok(nanos.max(1).try_into().unwrap_or(i64::MAX))
}
