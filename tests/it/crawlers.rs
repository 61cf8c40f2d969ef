//! The recipes of docs/crawlers.md, with the real clients.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::support::{Gate, Site, reply};

const PAGE: &str = include_str!("../../docs/crawlers.md");
const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/crawlers");
const OPEN: [&str; 3] = ["/open/1", "/open/2", "/open/3"];
const PRIVATE: [&str; 3] = ["/private/1", "/private/2", "/private/3"];

/// A browser follows no links by itself.
const SCRIPT: &str = "<script>for (const link of [...document.links]) {
    const request = new XMLHttpRequest();
    request.open('GET', link.href, false);
    request.send();
    document.body.append(request.responseText);
}</script>";

macro_rules! recipes {
    ($($test:ident: $heading:literal,)*) => {
        $(#[tokio::test]
        #[ignore = "needs the clients that tests/crawlers/install.sh installs"]
        async fn $test() {
            obeys($heading, "a.test").await;
        })*

        #[test]
        fn every_recipe_has_a_test() {
            let headings: Vec<_> = PAGE.lines().filter_map(|it| it.strip_prefix("### ")).collect();
            assert_eq!(headings, [$($heading),*]);
        }
    };
}

recipes! {
    curl_obeys: "curl",
    wget_obeys: "wget",
    urllib_obeys: "urllib",
    requests_obeys: "requests",
    httpx_obeys: "httpx",
    aiohttp_obeys: "aiohttp",
    scrapy_obeys: "Scrapy",
    node_26_obeys: "Node 26",
    node_20_obeys: "Node 20",
    java_obeys: "Java",
    go_obeys: "Go",
    chromium_obeys: "Chromium",
}

#[tokio::test]
#[ignore = "needs the clients that tests/crawlers/install.sh installs"]
async fn clients_that_would_skip_the_proxy_for_loopback_are_told_not_to() {
    obeys("Java", "localhost").await;
    obeys("Chromium", "localhost").await;
}

#[tokio::test]
#[ignore = "needs the clients that tests/crawlers/install.sh installs"]
async fn go_skips_the_proxy_for_loopback_and_is_caught_by_isolate() {
    let trial = Trial::new("localhost").await;
    let isolated = format!("run --isolate --port {}", trial.site.port);
    trial.assert_obeyed(&trial.run("Go", &recipe("Go").replacen("run", &isolated, 1)));
}

async fn obeys(heading: &str, host: &str) {
    let trial = Trial::new(host).await;
    trial.assert_obeyed(&trial.run(heading, &recipe(heading)));
}

fn recipe(heading: &str) -> String {
    let (_, section) = PAGE.split_once(&format!("### {heading}\n\n```sh\n")).unwrap();
    let (recipe, _) = section.split_once("\n```").unwrap();
    match heading {
        "Chromium" if nix::unistd::geteuid().is_root() => format!("{recipe} --no-sandbox"),
        _ => recipe.into(),
    }
}

struct Trial {
    site: Site,
    gate: Gate,
    url: String,
}

impl Trial {
    async fn new(host: &str) -> Self {
        let site = Site::https("User-agent: *\nDisallow: /private\n").await;
        let links =
            [OPEN, PRIVATE].concat().into_iter().map(|it| format!("<a href=\"{it}\">a</a>"));
        let index = format!("<body>{}{SCRIPT}", links.collect::<String>());
        site.set("/", reply(200, index).header("content-type", "text/html"));
        // Every client is given paths with spaces and quotes, and no way to any other host.
        let gate = Gate::prepare(&format!(
            r#"
            state_dir = "it's \"the\" state"
            upstream.hosts = {{ "a.test:443" = "127.0.0.1:{}", localhost = "127.0.0.1" }}
            site = [{{ hosts = ["a.test", "localhost"] }}, {{ hosts = ["*"], block = true }}]
            "#,
            site.port
        ));
        for program in fs::read_dir(PROGRAMS).unwrap().flatten().filter(|it| it.path().is_file()) {
            fs::copy(program.path(), gate.path("").join(program.file_name())).unwrap();
        }
        fs::write(gate.path(".wgetrc"), "use_proxy = off\nno_proxy = a.test\ndir_prefix = saved")
            .unwrap();
        let url = if host == "a.test" { "https://a.test/".into() } else { site.url_at(host, "/") };
        Self { site, gate, url }
    }

    /// Gives all that the client printed or saved, and what `run` said.
    fn run(&self, heading: &str, recipe: &str) -> (String, String) {
        let crawlgate = self.gate.command();
        let output = Command::new("sh")
            .args(["-c", recipe])
            .current_dir(self.gate.path(""))
            .env_clear()
            .envs(crawlgate.get_envs().filter_map(|(name, value)| Some((name, value?))))
            .envs([
                ("URL", &*self.url),
                ("no_proxy", "*"),
                ("NO_PROXY", "*"),
                ("GOTOOLCHAIN", "local"),
            ])
            .env("PATH", search_path(heading))
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&output.stderr).into_owned();
        assert_eq!(output.status.code(), Some(if heading == "wget" { 8 } else { 0 }), "{said}");
        let saved = OPEN.map(|page| fs::read(self.gate.path(&format!("saved/a.test{page}"))));
        let got = saved.into_iter().flatten().flatten().chain(output.stdout).collect();
        (String::from_utf8(got).unwrap(), said)
    }

    fn assert_obeyed(&self, (got, said): &(String, String)) {
        for page in OPEN {
            assert!(got.contains(&format!("page {page}")), "{page} is not in:\n{got}\n{said}");
        }
        let seen = self.site.paths();
        assert!(!seen.iter().any(|path| path.starts_with("/private")), "{seen:?}");
        assert!(said.contains(" 3    Disallow: /private\n"), "the client must have tried:\n{said}");
        assert_eq!(self.site.robots_fetches(), 1);
    }
}

fn search_path(heading: &str) -> OsString {
    let installed = env::var_os("CRAWLGATE_TEST_CLIENTS")
        .map_or_else(|| Path::new(PROGRAMS).join("../../target/crawlers"), PathBuf::from);
    let installed = installed.canonicalize().expect("run tests/crawlers/install.sh first");
    let first = [
        Path::new(env!("CARGO_BIN_EXE_crawlgate")).parent().unwrap().into(),
        installed.join(if heading == "Node 26" { "node/bin" } else { "python/bin" }),
    ];
    env::join_paths(first.into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap())))
        .unwrap()
}
