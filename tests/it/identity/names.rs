//! One name: the User-Agent that sites see, and the token that they would have to write.

use crate::support::{Gate, Site};

const WARNING: &str = "cannot learn that OtterBot is the name to write in robots.txt";

#[tokio::test]
async fn the_top_level_user_agent_is_every_clients_unless_it_has_its_own() {
    let site = Site::http("User-agent: OtterBot\nDisallow: /private\n").await;
    let gate = Gate::start(
        "user_agent = 'OtterBot/2.0'
        client = [{ name = 'own', password = 'pw', user_agent = 'Stoat/1' }, { name = 'plain' }]",
    );
    assert_eq!(gate.get(&site.url("/private")).agent("Scrapy/2").await.status, 403);
    gate.get(&site.url("/")).agent("Scrapy/2").await;
    gate.get(&site.url("/")).sign_in("own", "pw").await;
    let seen: Vec<_> = site.seen().iter().map(|it| it.headers["user-agent"].clone()).collect();
    assert_eq!(seen, ["OtterBot/2.0", "OtterBot/2.0", "Stoat/1"]);
}

#[tokio::test]
async fn a_user_agent_without_the_token_is_pointed_out_once() {
    let site = Site::http("User-agent: *\nDisallow: /private\n").await;
    let mut gate = Gate::start("agents = ['OtterBot', 'Otter']");
    for agent in ["otterbot/2.0", "Mozilla/5.0 (compatible; Otter; +https://a.test)"] {
        gate.get(&site.url("/")).agent(agent).await;
    }
    for agent in ["OtterBotany/1", "Scrapy/2"] {
        gate.get(&site.url("/")).agent(agent).await;
    }
    gate.stop().await;
    let said = gate.stderr();
    assert_eq!(said.matches(WARNING).count(), 1, "{said}");
    assert!(said.contains("sites see the User-Agent \"OtterBotany/1\""), "{said}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs curl"]
async fn run_takes_a_user_agent_and_purposes() {
    let site = Site::https("User-agent: *\nContent-Usage: /own train-ai=n\n").await;
    let gate = Gate::prepare("purposes = 'search'");
    let run = |flags: &str, path| {
        let line = format!("run --agent OtterBot {flags}-- curl -s {}", site.url(path));
        gate.cli(&line.split(' ').collect::<Vec<_>>())
    };
    let (_, got, said) = run("", "/own");
    assert!(got == "page /own" && said.matches(WARNING).count() == 1, "{got}{said}");

    let (_, _, said) = run("--user-agent OtterBot/2.0 ", "/");
    assert!(!said.contains(WARNING), "{said}");
    assert_eq!(site.pages()[1].header("user-agent"), "OtterBot/2.0");

    let (_, got, _) = run("--purpose ai-input --purpose ai-train ", "/own");
    assert!(got.contains("usage_reserved"), "{got}");
    for (flags, fix) in [("--purpose ai ", "ai-train"), ("--user-agent Ötter ", "line of ASCII")] {
        let (status, _, said) = run(flags, "/");
        assert!(status == 2 && said.contains(fix), "{said}");
    }
}
