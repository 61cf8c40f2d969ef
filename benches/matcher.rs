//! The matcher beside `texting_robots` and `robotstxt`, and at its worst.
//!
//! Run with `cargo bench --manifest-path benches/Cargo.toml --bench matcher`. It reads the corpus in
//! `../shared/robots/real.jsonl`, beside the repository.

use std::fs;
use std::hint::black_box;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use crawlgate::robots::{MAX_SIZE, Robots};
use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use robotstxt::{DefaultMatcher, RobotsParseHandler};
use serde::Deserialize;
use texting_robots::Robot;

/// The corpus has cases for many agents, but `texting_robots` parses a file for just one.
const AGENT: &str = "UnknownBot";
const ORIGIN: &str = "http://example.test";

criterion_group!(benches, memory, parsing, checking, scaling, hostile);
criterion_main!(benches);

/// Prints what parsed files keep, and fails if the check of an ordinary URL allocates.
fn memory(_: &mut Criterion) {
    let mut sizes = Vec::new();
    let (mut checks, mut ordinary, mut allocating) = (0, 0, 0);
    for site in &*SITES {
        let mut robots = Robots::default();
        let parse = allocation_counter::measure(|| robots = Robots::parse(&site.file));
        sizes.push(parse.bytes_current + size_of::<Robots>() as i64);
        for path in site.paths() {
            let check = allocation_counter::measure(|| _ = black_box(robots.check(&[AGENT], path)));
            assert!(check.count_total == 0 || !is_ordinary(path), "checking {path} allocates");
            checks += 1;
            ordinary += usize::from(is_ordinary(path));
            allocating += usize::from(check.count_total > 0);
        }
    }
    sizes.sort_unstable();
    let (median, total) = (sizes[sizes.len() / 2], sizes.iter().sum::<i64>());
    let read: usize = SITES.iter().map(|site| site.file.len()).sum();
    eprintln!("{} files of {read} bytes keep {total} bytes; the median {median}", sizes.len());
    eprintln!("{allocating} of {checks} checks allocate; none of the {ordinary} ordinary ones\n");
}

fn parsing(c: &mut Criterion) {
    let mut group = c.benchmark_group("parse");
    group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements(SITES.len() as u64));
    let mut bench = |name, parse: fn(&Site)| {
        group.bench_function(name, |b| b.iter(|| SITES.iter().for_each(parse)));
    };
    bench("crawlgate", |site| _ = black_box(Robots::parse(&site.file)));
    bench("texting_robots", |site| _ = black_box(Robot::new(AGENT, &site.file)));
    bench("robotstxt", |site| robotstxt::parse_robotstxt(&site.text, &mut Discard));
    group.finish();
}

fn checking(c: &mut Criterion) {
    let mut group = c.benchmark_group("check");
    let urls: usize = SITES.iter().map(|site| site.urls.len()).sum();
    group.sample_size(20).sampling_mode(SamplingMode::Flat);
    group.throughput(Throughput::Elements(urls as u64));

    let parsed: Vec<_> = SITES.iter().map(|site| Robots::parse(&site.file)).collect();
    group.bench_function("crawlgate", |b| {
        b.iter(|| count_allowed(|at, url| parsed[at].check(&[AGENT], url).is_allowed()));
    });
    let parsed: Vec<_> = SITES.iter().flat_map(|site| Robot::new(AGENT, &site.file)).collect();
    group.bench_function("texting_robots", |b| {
        b.iter(|| count_allowed(|at, url| parsed[at].allowed(url)));
    });
    // It has no parsed form, and reads the file again for every URL.
    let allowed = |at: usize, url: &str| {
        DefaultMatcher::default().one_agent_allowed_by_robots(&SITES[at].text, AGENT, url)
    };
    group.bench_function("robotstxt", |b| b.iter(|| count_allowed(allowed)));
    group.finish();
}

/// A thousand paths spread over the whole file, half of them refused.
fn scaling(c: &mut Criterion) {
    let mut group = c.benchmark_group("plain rules");
    group.throughput(Throughput::Elements(1000));
    for count in [30, 30_000] {
        let rules: String = (0..count).map(|n| format!("Disallow: /shop/{n}/cart\n")).collect();
        let robots = Robots::parse(format!("User-agent: *\n{rules}").as_bytes());
        let path = |n: usize| format!("/shop/{}/{}", n * 7919 % count, ["cart", "item"][n % 2]);
        let paths: Vec<_> = (0..1000).map(path).collect();
        let allowed = || paths.iter().filter(|p| robots.check(&[AGENT], p).is_allowed()).count();
        assert_eq!(allowed(), 500);
        group.bench_function(count.to_string(), |b| b.iter(allowed));
    }
    group.finish();
}

/// Files of the largest size, against URLs of 16 KiB that are built to suit them.
fn hostile(c: &mut Criterion) {
    let long = format!("/x{}y", "a".repeat(16_000));
    let periodic = format!("/{}", "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaab".repeat(520));
    let many_forms = format!("/p//../q%2F/../r//%5C../s//\\..//t{long}");
    let agents = full_of(|_| "User-agent: *\n".into());
    let cases = [
        ("absent pieces", full_of(|n| format!("Disallow: /*a*a*a*b{n}\n")), &long),
        ("misordered pieces", full_of(|_| "Allow:*y*x\n".into()), &long),
        ("near misses", full_of(|_| format!("Allow:*{}\n", "a".repeat(31))), &periodic),
        ("tiny pieces", full_of(|_| format!("Allow:{}*x\n", "*a".repeat(500))), &long),
        ("many forms", full_of(|_| "Allow:*y*x\n".into()), &many_forms),
        ("many groups", full_of(|_| "useragent:*\nallow:*y*x\n".into()), &many_forms),
        (
            "agents times rules",
            agents[..MAX_SIZE / 2].to_owned()
                + &full_of(|n| format!("Allow:/{n}\n"))[..MAX_SIZE / 2],
            &long,
        ),
    ];
    let mut group = c.benchmark_group("hostile");
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    for (name, file, path) in cases {
        let parse = || Robots::parse(file.as_bytes());
        let robots = parse();
        group.bench_function(format!("{name}/parse"), |b| b.iter(parse));
        group.bench_function(format!("{name}/check"), |b| b.iter(|| robots.check(&[AGENT], path)));
    }
    group.finish();
}

struct Site {
    file: Vec<u8>,
    text: String,
    urls: Vec<String>,
}

impl Site {
    fn paths(&self) -> impl Iterator<Item = &str> {
        self.urls.iter().filter_map(|url| url.strip_prefix(ORIGIN))
    }
}

/// The corpus, less the files that one of the other crates cannot read.
static SITES: LazyLock<Vec<Site>> = LazyLock::new(|| {
    #[derive(Deserialize)]
    struct Line {
        robots_base64: String,
        cases: Vec<Case>,
    }
    #[derive(Deserialize)]
    struct Case {
        url: String,
    }

    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../shared/robots/real.jsonl");
    let corpus = fs::read_to_string(path).unwrap_or_else(|error| panic!("{path}: {error}"));
    let sites = corpus.lines().filter_map(|line| {
        let line: Line = serde_json::from_str(line).expect("the corpus is JSON Lines");
        let file = BASE64_STANDARD.decode(line.robots_base64).expect("files are in Base64");
        Robot::new(AGENT, &file).ok()?;
        let text = String::from_utf8(file.clone()).ok()?;
        Some(Site { file, text, urls: line.cases.into_iter().map(|case| case.url).collect() })
    });
    sites.collect()
});

fn count_allowed(is_allowed: impl Fn(usize, &str) -> bool) -> usize {
    let count = |(at, site): (_, &Site)| site.urls.iter().filter(|url| is_allowed(at, url)).count();
    SITES.iter().enumerate().map(count).sum()
}

/// Nothing to respell and nothing to resolve.
fn is_ordinary(path: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/-._~?&=+,:@!'()".contains(&byte);
    path.bytes().all(is_plain) && !path.contains("//") && !path.contains("/.")
}

fn full_of(line: impl Fn(usize) -> String) -> String {
    let mut file = String::from("User-agent: *\n");
    for line in (0..).map(line) {
        if file.len() + line.len() > MAX_SIZE {
            break;
        }
        file += &line;
    }
    file
}

/// `robotstxt` only reports lines to a handler, so its figure is for a parse that keeps nothing.
struct Discard;

impl RobotsParseHandler for Discard {
    fn handle_robots_start(&mut self) {}
    fn handle_robots_end(&mut self) {}
    fn handle_user_agent(&mut self, _: u32, agent: &str) {
        black_box(agent);
    }
    fn handle_allow(&mut self, _: u32, path: &str) {
        black_box(path);
    }
    fn handle_disallow(&mut self, _: u32, path: &str) {
        black_box(path);
    }
    fn handle_sitemap(&mut self, _: u32, _: &str) {}
    fn handle_unknown_action(&mut self, _: u32, _: &str, _: &str) {}
}
