//! How often, and after which pauses, the gate asks again for a policy file that has failed.

use std::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// The pause doubles up to this. Only a Retry-After on robots.txt makes it longer.
pub const MAX_PAUSE: Duration = Duration::from_secs(5);
/// The most that all the pauses of one fetch add up to.
pub const MAX_PAUSING: Duration = Duration::from_secs(60);
/// An opt-out file that keeps failing counts as absent, which a single bad answer must not decide.
const OPT_OUT_RETRIES: u32 = 2;

/// The further tries that a fetch has left.
#[derive(Clone, Copy, Debug)]
pub struct Retries {
    left: u32,
    next_pause: Duration,
    /// No pause is shorter than this.
    crawl_delay: Duration,
    /// A longer Retry-After ends the fetch.
    longest_pause: Duration,
    time_left: Duration,
}

impl Retries {
    pub fn for_robots_txt(retries: u32, max_wait: Duration) -> Self {
        Self {
            left: retries,
            next_pause: FIRST_PAUSE,
            crawl_delay: Duration::ZERO,
            longest_pause: MAX_PAUSING,
            time_left: max_wait.min(MAX_PAUSING),
        }
    }

    pub fn for_opt_out_file(crawl_delay: Duration) -> Self {
        Self {
            left: OPT_OUT_RETRIES,
            next_pause: FIRST_PAUSE,
            crawl_delay: crawl_delay.min(MAX_PAUSE),
            longest_pause: MAX_PAUSE,
            time_left: MAX_PAUSING,
        }
    }

    /// Uses up a try, and gives the pause before it. `asked` is the site's Retry-After, or zero.
    pub fn take(&mut self, asked: Duration) -> Option<Duration> {
        let pause = asked.max(self.next_pause).max(self.crawl_delay);
        if self.left == 0 || pause > self.longest_pause.min(self.time_left) {
            return None;
        }
        self.left -= 1;
        self.time_left -= pause;
        self.next_pause = (self.next_pause * 2).min(MAX_PAUSE);
        Some(pause)
    }

    /// Whether a failure without a Retry-After would be followed by another try.
    pub fn has_any(mut self) -> bool {
        self.take(Duration::ZERO).is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    /// The pauses, in seconds, if every answer has this Retry-After.
    fn pauses(mut retries: Retries, asked: u64) -> Vec<u64> {
        iter::from_fn(|| Some(retries.take(Duration::from_secs(asked))?.as_secs())).collect()
    }

    #[test]
    fn the_pauses_for_robots_txt_fit_in_a_minute_and_in_max_wait() {
        for (retries, max_wait, asked, expected) in [
            (2, 300, 0, &[1, 2][..]),
            (0, 300, 0, &[]),
            (10, 300, 0, &[1, 2, 4, 5, 5, 5, 5, 5, 5, 5]),
            (2, 300, 30, &[30, 30]),
            (2, 300, 60, &[60]),
            (2, 300, 61, &[]),
            (2, 2, 0, &[1]),
            (2, 9, 10, &[]),
        ] {
            let retries = Retries::for_robots_txt(retries, Duration::from_secs(max_wait));
            assert_eq!(pauses(retries, asked), expected, "{retries:?}");
        }
    }

    #[test]
    fn no_pause_for_an_opt_out_file_is_longer_than_five_seconds() {
        let under =
            |delay, asked| pauses(Retries::for_opt_out_file(Duration::from_secs(delay)), asked);
        assert_eq!([under(0, 0), under(30, 0), under(0, 5)], [[1, 2], [5, 5], [5, 5]]);
        assert!(under(0, 6).is_empty());
    }
}
