//! `/metrics`.

use std::fs;
use std::process::{Command, Stdio};
use std::time::UNIX_EPOCH;

use super::{Admin, LISTEN, ROBOTS, start};
use crate::support::{Gate, Site, eventually, raw_site, reply, together};

const MANUAL: &str = include_str!("../../../docs/metrics.md");
const ALERTS: &str = include_str!("../../../config/prometheus/alerts.yml");
const DASHBOARD: &str = include_str!("../../../config/grafana/dashboard.json");
const SETTINGS: &str = "
client = [{ name = 'otter', password = 'o', max_bytes = '1MiB' },
          { name = 'trial', password = 't', mode = 'report' }]
site = [{ hosts = ['b.test'], exempt = 'ours' }]
";

/// Makes 24 requests, of which 22 are forwarded.
async fn crawl(gate: &Gate, admin: &Admin) {
    let site = Site::http("").await;
    site.set("/robots.txt", reply(200, ROBOTS).after(200));
    site.set("/slow", reply(404, "").after(300));
    let otter = |url: &str| gate.get(url).sign_in("otter", "o");
    together((0..19).map(|_| otter(&site.url("/a")))).await;
    otter(&site.url("/slow")).await;
    otter(&site.url("/private")).await;
    otter(&format!("http://b.test:{}/", raw_site(async |_| ()).await)).await;
    gate.get(&site.url("/private")).sign_in("trial", "t").await;
    gate.get(&site.url("/a")).sign_in("stranger", "x").await;
    let ended = async || admin.metric("crawlgate_response_duration_seconds_count").await;
    eventually("every response", async || ended().await.filter(|&count| count == 22.0)).await;
}

#[tokio::test]
async fn a_try_that_another_follows_is_not_counted_as_unreachable() {
    let (gate, admin) = start("pacing.retries = 1");
    let site = Site::http("").await;
    site.set("/robots.txt", reply(502, ""));
    gate.get(&site.url("/")).await;
    let text = admin.get("/metrics").await.body;
    for outcome in ["retried", "unreachable"] {
        let line = format!("fetches_total{{file=\"/robots.txt\",outcome=\"{outcome}\"}} 1\n");
        assert!(text.contains(&line), "{text}");
    }
}

#[tokio::test]
async fn metrics_count_what_the_audit_log_records() {
    let (gate, admin) = start(SETTINGS);
    crawl(&gate, &admin).await;
    let text = admin.get("/metrics").await.body;
    let expected = r#"
decisions_total{client="otter",verdict="allow",reason="robots_allowed",enforced="true"} 20
decisions_total{client="otter",verdict="allow",reason="site_exempt",enforced="true"} 1
decisions_total{client="otter",verdict="deny",reason="robots_disallowed",enforced="true"} 1
decisions_total{client="trial",verdict="deny",reason="robots_disallowed",enforced="false"} 1
decisions_total{client="",verdict="deny",reason="auth_required",enforced="true"} 1
fetches_total{file="/robots.txt",outcome="rules"} 1
fetches_total{file="/robots.txt",outcome="unreachable"} 0
responses_total{status="2xx"} 20
responses_total{status="4xx"} 1
responses_total{status="none"} 1
response_bytes_total 146
upstream_faults_total{fault="connection_terminated"} 1
retries_total 0
wait_seconds_count 22
wait_seconds_bucket{le="+Inf"} 22
cache_entries 1"#;
    for line in expected.trim().lines() {
        assert!(text.contains(&format!("\ncrawlgate_{line}\n")), "no {line} in\n{text}");
    }
    for result in ["hit", "fetched", "joined", "stale"] {
        let logged = gate.decided("cache").iter().filter(|it| *it == result).count();
        let series = format!("crawlgate_cache_lookups_total{{result=\"{result}\"}}");
        assert_eq!(admin.metric(&series).await, Some(logged as f64), "{result}");
    }
    assert!(admin.metric("crawlgate_wait_seconds_sum").await >= Some(0.2));
    assert!(admin.metric("crawlgate_response_duration_seconds_sum").await >= Some(0.3));
    assert!(admin.metric("crawlgate_cache_size_bytes").await > Some(0.0));
    assert!(!text.contains(".test") && !text.contains("stranger"), "callers choose no label");
}

#[tokio::test]
async fn histograms_have_buckets_from_a_millisecond_to_five_minutes() {
    let (_gate, admin) = start("");
    let text = admin.get("/metrics").await.body;
    for name in ["wait", "response_duration"] {
        let prefix = format!("crawlgate_{name}_seconds_bucket{{le=\"");
        let bounds = text.lines().filter_map(|line| line.strip_prefix(&prefix)?.split('"').next());
        assert_eq!(
            bounds.collect::<Vec<_>>().join(" "),
            "0.001 0.005 0.01 0.025 0.05 0.1 0.25 0.5 1 2.5 5 10 30 60 300 +Inf"
        );
    }
}

#[tokio::test]
async fn limits_are_those_in_force_after_a_reload() {
    let (gate, admin) = start("robots.cache_size = '1MiB'");
    gate.reload(&format!("{LISTEN}robots.cache_size = '2MiB'\nlimits.queued = 7")).await;
    assert_eq!(admin.metric("crawlgate_cache_limit_bytes").await, Some(1_048_576.0));
    assert_eq!(admin.metric("crawlgate_queued_requests_limit").await, Some(7.0));
}

#[tokio::test]
async fn the_process_describes_itself() {
    let before = UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let (_gate, admin) = start("");
    let value = async |name| admin.metric(name).await.unwrap();
    let started = value("process_start_time_seconds").await;
    assert!((before..UNIX_EPOCH.elapsed().unwrap().as_secs_f64()).contains(&started));
    assert!((3.0..value("process_max_fds").await).contains(&value("process_open_fds").await));
    let resident = value("process_resident_memory_bytes").await;
    assert!((1e6..value("process_virtual_memory_bytes").await).contains(&resident));
    assert!(value("process_cpu_seconds_total").await > 0.0);
    let build = concat!("crawlgate_build_info{version=\"", env!("CARGO_PKG_VERSION"), "\"}");
    assert_eq!(value(build).await, 1.0);
    assert_eq!(admin.metric("crawlgate_fleet_up").await, None);
}

#[tokio::test]
async fn the_manual_names_every_metric_and_no_shipped_file_names_another() {
    let hangs_up = raw_site(async |_| ()).await;
    let settings = format!("fleet.url = 'redis://127.0.0.1:{hangs_up}'\npage_cache.mode = 'on'");
    let quota = "client = [{ name = 'otter', password = 'o', max_requests = 1 }]";
    let (_gate, admin) = start(&format!("{settings}\n{quota}"));
    let text = admin.get("/metrics").await.body;
    let types = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    let served: Vec<_> = types.collect();
    served.iter().for_each(|name| assert!(MANUAL.contains(&format!("`{name}`")), "{name}"));

    let files = [MANUAL, ALERTS, DASHBOARD].join(" ");
    let words = files.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    for word in words.filter(|it| it.starts_with("crawlgate_") || it.starts_with("process_")) {
        assert!(served.contains(&word.trim_end_matches("_bucket")), "{word}");
    }
}

#[tokio::test]
#[ignore = "needs promtool, from Debian's prometheus package"]
async fn promtool_accepts_the_metrics() {
    let hangs_up = raw_site(async |_| ()).await;
    let fleet = format!("fleet = {{ url = 'redis://127.0.0.1:{hangs_up}', on_outage = 'local' }}");
    let (gate, admin) = start(&format!("{fleet}{SETTINGS}"));
    let check = async || {
        fs::write(gate.path("metrics"), admin.get("/metrics").await.body).unwrap();
        promtool(&["check", "metrics"], fs::File::open(gate.path("metrics")).unwrap().into());
    };
    check().await;
    crawl(&gate, &admin).await;
    check().await;
}

#[test]
#[ignore = "needs promtool, from Debian's prometheus package"]
fn the_alerts_fire_when_they_should() {
    promtool(&["check", "rules", "config/prometheus/alerts.yml"], Stdio::null());
    promtool(&["test", "rules", "tests/it/admin/alerts.yml"], Stdio::null());
}

fn promtool(args: &[&str], input: Stdio) {
    let output = Command::new("promtool").args(args).stdin(input).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}
