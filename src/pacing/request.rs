//! What a request asks of the pacer.

use std::time::Duration;

use jiff::Timestamp;

use super::group::GroupName;
use super::rules::PacingParams;
use crate::target::Origin;

#[derive(Clone)]
pub struct PacingRequest<'a> {
    pub origin: &'a Origin,
    pub group: GroupName,
    /// Other hosts may be in the group. A host that is paced alone has few files to fetch, and they
    /// wait for none of its requests.
    pub is_grouped: bool,
    /// With the Crawl-delay that the origin itself asks for.
    pub params: PacingParams,
    /// Zero for a request that keeps no Crawl-delay; `None` for one that knows of none, as
    /// robots.txt has yet to be fetched.
    pub crawl_delay_cap: Option<Duration>,
    /// When the operator last ended the back-off of its host.
    pub resumed: Option<Timestamp>,
    pub max_wait: Duration,
    pub max_queued: usize,
    pub max_queued_per_host: usize,
}
