//! Sorts attempts and the gate's own fetches by host.
//!
//! Whether a site saw an attempt is known only when its request ends, and requests end in any
//! order. Sorting gives each host's attempts back in the order in which they left.

use serde::{Deserialize, Serialize};

use super::exact_tally::ExactTally;
use super::forecast::{Forecast, Limits};
use super::gaps::{Arrival, Gaps, HostTraffic};
use crate::audit::read::{Filter, Machines};
use crate::audit::scratch::ScratchError;
use crate::audit::sorter::{Sorter, fingerprint};

/// Each row has the host's fingerprint and a position as its key, and the host in its value.
#[derive(Default)]
pub struct ByHost(Sorter<(u128, u64), (Box<str>, HostEvent)>);

#[derive(Clone, Serialize, Deserialize)]
enum HostEvent {
    Selected,
    Observed(Box<Limits>),
    Arrival(Arrival),
    OwnFetch { url: String, status: Option<u16> },
}

/// What holds for a whole host sorts before all else of it. Attempts have positions from 1.
const WHOLE_HOST: u64 = 0;
const OWN_FETCH: u64 = u64::MAX;

impl ByHost {
    /// Notes that the filter has taken one of the host's requests.
    pub fn select(&mut self, host: &str) {
        self.push(host, WHOLE_HOST, HostEvent::Selected, 0);
    }

    /// Notes the `limits` that an observed request to the host would have shared with all clients.
    pub fn add_observed(&mut self, host: &str, limits: Limits) {
        self.push(host, WHOLE_HOST, HostEvent::Observed(limits.into()), size_of::<Limits>());
    }

    pub fn add_arrival(&mut self, host: &str, position: u64, arrival: Arrival) {
        let length = arrival.text_bytes();
        self.push(host, position, HostEvent::Arrival(arrival), length);
    }

    pub fn add_own_fetch(&mut self, host: &str, url: &str, status: Option<u16>) {
        self.push(host, OWN_FETCH, HostEvent::OwnFetch { url: url.into(), status }, url.len());
    }

    /// Fills the two tables in. They leave out the hosts of which `filter` has hidden every request,
    /// but a period alone hides none of the gate's own fetches within it. `forecast` gets the
    /// attempts that were paced, at the hosts that had observed requests too.
    pub fn finish(
        self,
        filter: &Filter,
        machines: &Machines,
        gaps: &mut Gaps,
        own_fetches: &mut ExactTally<u64, 2>,
        forecast: &mut Forecast,
    ) -> Result<(), ScratchError> {
        let selected_only = filter.is_narrower_than_hosts();
        let all_fetches = !filter.picks_requests();
        let rows = self.0.finish()?;
        let mut rows = rows.iter().peekable();
        while let Some(((key, _), (host, _))) = rows.peek() {
            let (key, host) = (*key, host.clone());
            let mut is_shown = !selected_only;
            let mut observed = None;
            let mut traffic = HostTraffic::default();
            while let Some(((_, position), (_, event))) =
                rows.next_if(|((next, _), _)| *next == key)
            {
                match event {
                    HostEvent::Selected => is_shown = true,
                    HostEvent::Observed(limits) => observed = observed.max(Some(*limits)),
                    HostEvent::Arrival(arrival) => {
                        if let Some(limits) = observed
                            && let Some((time, load)) = arrival.paced()
                        {
                            forecast.add_paced(&host, limits, (time, position), load);
                        }
                        if is_shown {
                            traffic.add(arrival, machines);
                        }
                    }
                    HostEvent::OwnFetch { url, status } if is_shown || all_fetches => {
                        let status = status.map_or("no answer".into(), |it| it.to_string());
                        own_fetches.add([&url, &status], 1);
                    }
                    HostEvent::OwnFetch { .. } => {}
                }
            }
            gaps.add(&host, traffic);
        }
        gaps.finish()?;
        own_fetches.finish()
    }

    fn push(&mut self, host: &str, position: u64, event: HostEvent, text_bytes: usize) {
        self.0.push((fingerprint(host), position), (host.into(), event), host.len() + text_bytes);
    }
}
