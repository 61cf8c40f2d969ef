mod credentials;
mod hints;
mod scope;
mod set_args;

use std::time::Duration;
use std::{env, fs};

use super::*;
use crate::digest::Sha256;
use crate::policy::client::{Admits, AuthError, Client, Credentials, Mode};
use crate::policy::site::Treatment;

const EXAMPLE: &str = include_str!("../../config/crawlgate.toml");
const MANUAL: [&str; 2] =
    [include_str!("../../docs/settings.md"), include_str!("../../docs/clients-and-sites.md")];

fn parse(text: &str) -> Settings {
    Settings::parse(text, Path::new("/base")).unwrap()
}

fn error(text: &str) -> String {
    Settings::parse(text, Path::new("/base")).unwrap_err().to_string()
}

/// Parses `text` in a directory that holds the files which the examples name.
fn parse_example(text: &str) -> Settings {
    let dir = tempfile::tempdir().unwrap();
    for file in ["otter.password", "news.password", "parent.password", "admin.token"] {
        fs::write(dir.path().join(file), "hunter2\n").unwrap();
    }
    fs::write(dir.path().join("blocked.txt"), "shop.example\n").unwrap();
    Settings::parse(text, dir.path()).unwrap()
}

fn all_keys() -> Vec<(&'static str, &'static str)> {
    schema::tables().flat_map(|it| it.keys.iter().map(|&key| (it.table, key))).collect()
}

#[test]
fn the_example_file_gives_the_defaults() {
    let defaults = parse("");
    assert_eq!(Settings { sha256: defaults.sha256, ..parse(EXAMPLE) }, defaults);
}

#[test]
fn the_examples_in_the_example_file_are_valid() {
    let uncommented = EXAMPLE.lines().map(|line| match line.strip_prefix('#') {
        Some(example) if !example.starts_with(' ') => example,
        _ => line,
    });
    let settings = parse_example(&uncommented.collect::<Vec<_>>().join("\n"));
    assert_eq!(settings.admin.token.unwrap().expose(), "hunter2");
    assert_eq!(settings.clients[0].name.as_deref(), Some("otter"));
    assert_eq!(settings.sites.len(), 6);
}

#[test]
fn the_manual_has_valid_examples_and_every_key() {
    for page in MANUAL {
        for block in page.split("```toml\n").skip(1) {
            parse_example(block.split_once("```").unwrap().0);
        }
    }
    for (table, key) in all_keys() {
        let quoted = format!("`{key}`");
        assert!(MANUAL.iter().any(|page| page.contains(&quoted)), "{table}.{key}");
        let is_in_example = EXAMPLE.contains(&format!("{key} = ")) || EXAMPLE.contains(&quoted);
        assert!(is_in_example, "{table}.{key}");
    }
}

#[test]
fn every_key_is_read_and_no_value_makes_it_panic() {
    for (table, key) in all_keys() {
        let header = match (table, key) {
            ("", _) => String::new(),
            ("client", _) if key != "name" => "[[client]]\nname = 'a'".into(),
            ("site", _) if key != "hosts" => "[[site]]\nhosts = 'a'".into(),
            ("client.identity", _) => "[[client]]\nname = 'a'\n[client.identity]".into(),
            _ => schema::header(table),
        };
        let line = format!("line {}: ", header.lines().count().max(1) + 1);
        let numbers = ["-1", "nan", "inf", "1e99", "0xffffffffffffffffff"];
        let others = ["1979-05-27", "[[1]]", "{ a = 1 }", "''", "\"\\u0000\\n\""];
        for value in numbers.into_iter().chain(others) {
            let text = format!("{header}\n{key} = {value}");
            let message = error(&text);
            assert!(message.starts_with(&line) && message.contains(key), "{text}: {message}");
            assert!(!message.contains(char::is_control), "{message}");
        }
    }
}

#[test]
fn errors_give_the_line_the_cause_and_the_fix() {
    for (text, line, expected) in [
        ("[pacing]\ndealy = 1", 2, "unknown key `pacing.dealy`; did you mean `delay`?"),
        ("[pacing]\nMax-Wait = 1", 2, "did you mean `max_wait`?"),
        ("delay = 1", 1, "`delay`, which goes under [pacing]?"),
        ("[robots]\nagents = []", 2, "`agents`, which goes above the first [table]?"),
        ("[[clients]]\nname = 'a'", 1, "did you mean `client`?"),
        ("[[client]]\nnmae = 'a'", 2, "did you mean `name`?"),
        ("\"a\\nb\" = 1", 1, "unknown key `a\\nb`"),
        ("\n[client]\nname = 'a'", 2, "under a line [[client]]"),
        ("[[robots]]", 1, "under a line [robots]"),
        ("[pacing]\ndelay = 5s", 2, "in straight \"quotes\""),
        ("mode = 'report'\nmode = 'enforce'", 2, "each key and each [table] once"),
        ("\nmode\u{a0}= 'report'", 2, "no-break or invisible space"),
        ("\u{200b}mode = 'report'", 1, "no-break or invisible space"),
        ("```toml\nmode = 'report'\n```", 1, "remove the Markdown fence"),
        ("state_dir = \"C:\\state\"", 1, "in 'single quotes'"),
        ("mode = 'audit'", 1, "must be \"enforce\" or \"report\" or \"observe\", not \"audit\""),
        ("agents = [\n'A',\n'OtterBot/2.0',\n]", 3, "a bare product token"),
        ("listen = []", 1, "list at least one"),
        ("listen = 3128", 1, "such as \"127.0.0.1:3128\""),
        ("[admin]\nlisten = '127.0.0.1:3128'", 2, "give `admin.listen` another port"),
        ("[admin]\nlisten = '0.0.0.0:1'", 2, "set `admin.token`"),
        ("[robots]\nttl = '24h 1s'", 2, "from 1ms to 24h"),
        ("[robots]\nfetch_timeout = 0", 2, "from 1ms to 365d"),
        ("[audit]\nkeep = '99999999999999999999y'", 2, "a duration from 1s"),
        ("[robots]\ncache_size = 256", 2, "a size from \"1KiB\" to \"1TiB\""),
        ("[limits]\nheader_size = '4KiB'", 2, "from \"8KiB\""),
        ("[pacing]\nburst = 0", 2, "a whole number from 1"),
        ("[tls]\nca_key = 'k'", 2, "set both or neither"),
        ("[upstream]\nparent = 'http://p'\n[pacing]\ngroup_by = 'ip'", 4, "group by \"host\""),
        ("[upstream]\nparent = 'socks5://me@p'", 2, "both a user and a password"),
        ("[upstream.hosts]\na.test = '127.0.0.1'", 2, "put the whole name in quotes"),
        ("[upstream.hosts]\n'a.test' = 'b.test'", 2, "must be an IP address"),
        ("[upstream.hosts]\n'a.test:0' = '::1'", 2, "cannot match \"a.test:0\""),
        ("\n[[client]]\nmode = 'report'", 2, "has no name"),
        ("[[client]]\nname = 'a:b'", 2, "a name of letters"),
        ("[[client]]\nname = 'a'\n[[client]]\nname = 'a'", 4, "rename one"),
        ("[[client]]\nname = 'a'\nnetworks = []", 3, "list at least one"),
        ("[[client]]\nname = 'a'\npassword = 'p'\npassword_file = 'f'", 4, "remove one"),
        ("[[client]]\nname = 'a'\npassword_file = 'f'", 3, "\"/base/f\": cannot read the file"),
        ("[[site]]\nhosts = 'a'\n[[site]]\nblock = true", 3, "has no hosts"),
        ("[[site]]\nhosts = ['https://a.test']", 2, "no scheme, port or path"),
        ("[[site]]\nhosts = 'a'\nexempt = true", 3, "the reason to put on record"),
        ("[[site]]\nhosts = 'a'\ntunnel = ' '", 3, "the reason to put on record"),
        ("[[site]]\nhosts = 'a'\nblock = true\nexempt = 'x'", 4, "both `block` and `exempt`"),
        ("[[site]]\nhosts = 'a'\nexempt = 'x'\ntunnel = 'x'", 4, "both `exempt` and `tunnel`"),
    ] {
        let message = error(text);
        let has_line = message.starts_with(&format!("line {line}: "));
        assert!(has_line && message.contains(expected), "{text}\n{message}");
    }
}

#[test]
fn a_bad_pacing_value_names_its_key_and_what_would_do() {
    let group =
        |period| format!("[[site]]\nhosts = 'a'\ngroup = 'g'\nbudget_period = '{period}'\n");
    for (text, expected) in [
        (
            "pace_subresources = 'delay'",
            "true or false, without quotes, or \"page\" or \"crawl-delay\"",
        ),
        ("pacing.heartbeat = 'true'", "true or false, without quotes, or \"auto\""),
        ("pacing.latency_factor = -1", "a number from 0 to 100"),
        ("pacing.latency_factor = nan", "a number from 0 to 100"),
        ("pacing.max_refusals = 0", "a whole number from 1"),
        ("pacing.max_requests = 1.5", "a whole number from 1"),
        ("pacing.max_bytes = 0", "a size from"),
        ("pacing.bandwidth = '8Mbit/s'", "bytes per second"),
        ("client = [{ name = 'a', rate = 50 }]", "such as \"50/s\""),
        ("client = [{ name = 'a', budget_share = 25 }]", "such as 0.25 or \"25%\", not 25"),
        ("client = [{ name = 'a', budget_share = '0%' }]", "above 0 and up to 1"),
        ("client = [{ name = 'a', budget_period = '1h' }]", "add `max_requests` or `max_bytes`"),
        ("pacing.budget_period = 0", "a duration from 1s to 365d"),
        ("site = [{ hosts = 'a', group = 'a b' }]", "a name of letters"),
        (&[group("1h"), group("1d")].concat(), "line 8: an earlier [[site]] gives the group"),
    ] {
        assert!(error(text).contains(expected), "{}", error(text));
    }
}

#[test]
fn the_entries_of_a_group_get_the_strictest_of_their_pacing_keys() {
    let settings = parse(
        "site = [
            { hosts = 'a', group = 'g', delay = 2, concurrency = 4, max_requests = 9 },
            { hosts = 'b', group = 'g', delay = 1, concurrency = 3, bandwidth = '1kB/s' },
            { hosts = 'c', group = 'other' },
        ]",
    );
    let strictest = "delay = 2, concurrency = 3, max_requests = 9, bandwidth = 1000";
    let expected = parse(&format!("site = [{{ hosts = 'a', group = 'g', {strictest} }}]"));
    let is_strictest = settings.sites.iter().map(|site| site.pacing == expected.sites[0].pacing);
    assert_eq!(is_strictest.collect::<Vec<_>>(), [true, true, false]);
}

#[test]
fn only_a_near_key_is_suggested() {
    for (text, expected) in [
        (
            "[[site]]\npriority = 1",
            "; the keys of [[site]] are hosts, hosts_file, clients, block, exempt, tunnel,",
        ),
        ("[pacing]\njitter = 1", "; the keys of [pacing] are delay, burst,"),
        ("[logging]", "; the top-level keys and tables are listen, listen_tls,"),
        ("[robots]\ntimeout = 1", "; did you mean `fetch_timeout`?"),
        ("[[site]]\nhost = 'a'", "; did you mean `hosts`?"),
        ("concurency = 1", "; did you mean `concurrency`, which goes under [pacing]?"),
    ] {
        assert!(error(text).contains(expected), "{}", error(text));
    }
}

#[test]
fn secrets_appear_in_no_error_and_no_debug_output() {
    for text in [
        "upstream.parent = 'ftp://me:4711@p'",
        "upstream.parent = 'me:4711@p:80'",
        "upstream.parent = 'http://me:4711/x@p'",
        "upstream.parent = 'http://me:4711#x@p'",
        "upstream.parent = 'http://me:4711?x@p'",
        "upstream.parent = ['http://me:4711@p']",
        "upstream.parent = http://me:4711@p",
        "upstream.parent = \"http://me:4711@p",
        "fleet.url = 'http://:4711@p'",
        "fleet.url = 'redis://me:4711/x@p'",
        "listen = 'http://me:4711@p'",
        "admin.token = 4711",
        "client = [{ name = 'a', password = \"4711\\n\" }]",
        "client = [{ name = 'a', pasword = '4711' }]",
    ] {
        assert!(!error(text).contains("4711"), "{}", error(text));
    }
    let settings = parse(
        "upstream.parent = 'http://me:hunter2@p'\nfleet.url = 'redis://:hunter2@p'\n\
         admin.token = 'hunter2'\nclient = [{ name = 'a', password = 'hunter2' }]",
    );
    assert!(!format!("{settings:?}").contains("hunter2"));
}

#[test]
fn listening_beyond_loopback_needs_a_client_that_restricts_callers() {
    for key in ["listen", "transparent"] {
        for address in ["0.0.0.0:1", "[::]:1", "192.0.2.1:1"] {
            let open = format!("{key} = ['127.0.0.1:2', '{address}']\n");
            let client = format!("{open}[[client]]\nname = 'a'\n");
            assert!(error(&open).contains("open proxy"));
            assert!(error(&client).contains("open proxy"));
            parse(&format!("{client}password = 'p'"));
            parse(&format!("{client}networks = '10.0.0.0/8'"));
        }
    }
    let mut settings = parse("listen = ['localhost:1', '[::1]:1', '[::ffff:127.0.0.2]:1']");
    settings.listen.push("0.0.0.0:2".parse().unwrap());
    assert!(settings.validate().is_err());
    assert!(settings.check_listener(settings.listen[0]).is_ok());
    assert!(settings.check_listener(settings.listen[3]).is_err());
}

#[test]
fn durations_and_sizes_have_several_spellings() {
    for delay in ["1.5", "15e-1", "'1.5'", "'1.5s'", "'1500ms'", "'1s 500ms'", "'1.5 seconds'"] {
        let settings = parse(&format!("pacing.delay = {delay}"));
        assert_eq!(settings.pacing.delay, Some(Duration::from_millis(1500)), "{delay}");
    }
    for size in ["1_048_576", "0x100000", "'1MiB'", "'1024 kib'"] {
        assert_eq!(parse(&format!("robots.cache_size = {size}")).robots.cache_size, 1 << 20);
    }
}

#[test]
fn paths_start_from_the_settings_file() {
    let settings = parse("state_dir = 'state'\nupstream.ca_file = '/roots.pem'");
    assert_eq!(settings.audit_path(), Path::new("/base/state/audit.jsonl"));
    assert_eq!(settings.upstream.ca_file.unwrap(), Path::new("/roots.pem"));
    assert_eq!(parse("audit.path = '-'").audit_path(), Path::new("-"));
    assert_eq!(parse("state_dir = '~/s'").state_dir, env::home_dir().unwrap().join("s"));
}

#[test]
fn ranges_are_stored_as_addresses_are_compared() {
    let allow = ["10.0.0.1", "10.2.3.4/16", "::ffff:10.0.0.0/104", "::/0"].map(|range| {
        let stored = parse(&format!("upstream.allow = ['{range}']")).upstream.allow;
        stored.iter().next().unwrap().to_string()
    });
    assert_eq!(allow, ["10.0.0.1/32", "10.2.0.0/16", "10.0.0.0/8", "::/0"]);
}

#[test]
fn a_parent_url_is_taken_apart_and_decoded() {
    let parent = |url| parse(&format!("upstream.parent = '{url}'")).upstream.parent.unwrap();
    let credentials = Some(("m@e".into(), "p/w:".into()));
    let host = "p.test".parse().unwrap();
    let source = "upstream.parent";
    let socks = Parent {
        kind: ParentKind::Socks5,
        host,
        trailing_dot: false,
        port: 1080,
        credentials,
        source,
    };
    assert_eq!(parent("socks5://m%40e:p%2Fw:@P.test"), socks);
    let host = "::1".parse().unwrap();
    let http = Parent {
        kind: ParentKind::Http,
        host,
        trailing_dot: false,
        port: 80,
        credentials: None,
        source,
    };
    assert_eq!(parent("http://[::1]:80/"), http);
}

#[test]
fn the_most_specific_hosts_entry_wins() {
    let settings = parse(
        "[upstream.hosts]\n'*.test' = '127.0.0.1'\n'*.test:443' = '127.0.0.2'\n\
         '*.b.test' = '::1'\n'A.test.' = '127.0.0.4'\n'a.test:8443' = '127.0.0.5:9'",
    );
    for (host, port, expected) in [
        ("x.test", 80, Some("127.0.0.1:80")),
        ("x.test", 443, Some("127.0.0.2:443")),
        ("x.b.test", 443, Some("[::1]:443")),
        ("a.test", 443, Some("127.0.0.4:443")),
        ("a.test", 8443, Some("127.0.0.5:9")),
        ("a.example", 80, None),
    ] {
        let found = settings.upstream.hosts.lookup(&host.parse().unwrap(), port);
        assert_eq!(found, expected.map(|address| address.parse().unwrap()), "{host}:{port}");
    }
}

#[test]
fn the_first_matching_site_wins() {
    let settings = parse(
        "site = [{ hosts = 'a.test', block = false }, { hosts = '*.test', exempt = 'ours' }, \
         { hosts = 'b.test', block = true }]",
    );
    let treatment =
        |host: &str| Some(settings.site(&host.parse().unwrap(), None)?.treatment.clone());
    assert_eq!(treatment("a.test"), Some(Treatment::Check));
    assert_eq!(treatment("b.test"), Some(Treatment::Exempt("ours".into())));
    assert_eq!(treatment("c.example"), None);
}

const TWO_CLIENTS: &str = "agents = 'Top'\npurposes = 'search'\nmode = 'report'\n\
    pacing.max_wait = 7\n[[client]]\nname = 'plain'\n[[client]]\nname = 'own'\npassword = 'pw'\n\
    agents = ['A', 'B']\npurposes = []\nmode = 'enforce'\nmax_wait = 0";

#[test]
fn clients_inherit_what_they_do_not_set() {
    let clients = parse(TWO_CLIENTS).clients;
    let policy = |c: &Client| (c.agents.join(" "), c.purposes.len(), c.mode, c.max_wait.as_secs());
    assert_eq!(policy(&clients[0]), ("Top".into(), 1, Mode::Report, 7));
    assert_eq!(policy(&clients[1]), ("A B".into(), 0, Mode::Enforce, 0));
    assert_eq!(clients[0].admits, Admits::Loopback);
    assert_eq!(clients[1].admits, Admits::Password(vec![Credentials::new("own", "pw")]));
}

#[test]
fn acting_as_a_client_keeps_its_policy_and_drops_its_authentication() {
    let peer = "192.0.2.1".parse().unwrap();
    for (name, agents) in [(Some("own"), "A B"), (None, "Top")] {
        let mut settings = parse(TWO_CLIENTS);
        assert_eq!(settings.clients.identify(peer, None), Err(AuthError::AuthRequired));
        settings.act_as(name).unwrap();
        assert_eq!(settings.clients.identify(peer, None), Ok(0));
        assert_eq!(settings.clients[0].agents.join(" "), agents);
        assert!(settings.check_listener((peer, 1).into()).is_err());
    }
    let error = parse(TWO_CLIENTS).act_as(Some("other")).unwrap_err();
    assert_eq!(error.to_string(), "no [[client]] is named \"other\"; choose from plain, own");
}

#[test]
fn a_reload_names_only_the_keys_it_cannot_apply() {
    let new = parse("listen = 'localhost:1'\nrobots.ttl = 1\nfleet.url = 'redis://a'");
    assert_eq!(parse("").needs_restart(&new), ["listen", "fleet.url"]);
    assert!(parse("").needs_restart(&parse(TWO_CLIENTS)).is_empty());
}

#[test]
fn every_key_that_the_manual_marks_needs_a_restart() {
    let new = parse(
        "listen = 'localhost:1'\nlisten_tls = 'localhost:4'\n\
         transparent = 'localhost:2'\nstate_dir = 's'\n\
         robots.cache_size = '1MiB'\npage_cache.dir = 'p'\n\
         tls = { ca_cert = 'c', ca_key = 'k', cert_file = 'c', key_file = 'k' }\naudit.path = '-'\n\
         admin.listen = 'localhost:3'\nlimits = { robots_fetches = 1, idle_upstream = 1 }\n\
         [fleet]\nurl = 'redis://a'\nprefix = 'p'\nca_file = 'c'\ntimeout = 2\nsentinel = 's'\n\
         password_file = 'p'\ncert_file = 'c'\nkey_file = 'k'\nsentinel_user = 'u'\n\
         sentinel_password_file = 'p'",
    );
    let keys = parse("").needs_restart(&new);
    let names: Vec<_> = keys.iter().filter_map(|key| key.rsplit('.').next()).collect();
    let marked =
        MANUAL[0].match_indices("` †").filter_map(|(at, _)| MANUAL[0][..at].rsplit('`').next());
    assert_eq!(names, marked.collect::<Vec<_>>());
}

#[test]
fn settings_and_password_files_load_however_they_were_saved() {
    fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(bytes).collect()
    }
    let encodings: [fn(&str) -> Vec<u8>; 3] = [
        |text| text.into(),
        |text| utf16(text, u16::to_le_bytes),
        |text| utf16(text, u16::to_be_bytes),
    ];
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("crawlgate.toml");
    for encode in encodings {
        for mark in ["", "\u{feff}"] {
            for line_end in ["\n", "\r\n", "\r"] {
                let save = |text: &str| encode(&format!("{mark}{}", text.replace('\n', line_end)));
                let bytes = save("# é\n[[client]]\nname = 'a'\npassword_file = 'pw'\n");
                fs::write(&file, &bytes).unwrap();
                fs::write(dir.path().join("pw"), save("pä ss \n")).unwrap();
                let settings = load(Some(&file), Some(dir.path()), &[], NamedFiles::All).unwrap();
                let expected = Admits::Password(vec![Credentials::new("a", "pä ss")]);
                assert_eq!(settings.clients[0].admits, expected);
                assert_eq!(settings.sha256, Sha256::of(&bytes));
            }
        }
    }
}

#[test]
fn latin_1_is_ignored_in_a_comment_and_refused_in_a_value() {
    assert_eq!(parse(&files::decode(b"# caf\xe9\nmode = 'report'")).mode, Mode::Report);
    for text in [&b"state_dir = 'caf\xe9'"[..], b"admin.token = 'caf\xe9'"] {
        assert!(error(&files::decode(text)).contains("save the file as UTF-8"));
    }
}

#[test]
fn a_password_file_must_hold_one_line() {
    let dir = tempfile::tempdir().unwrap();
    for (content, cause) in [("", "is empty"), ("\n", "is empty"), ("a\nb\n", "must be one line")] {
        fs::write(dir.path().join("pw"), content).unwrap();
        let error = Settings::parse("admin.token_file = 'pw'", dir.path()).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_skipped_secret_file_is_not_opened_and_leaves_no_secret_to_guess() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("crawlgate.toml");
    let text = "listen = '0.0.0.0:1'\nadmin = { listen = '0.0.0.0:2', token_file = 'absent' }\n\
                client = [{ name = 'a', password_file = 'absent' }]";
    fs::write(&file, text).unwrap();
    let with = |named_files| load(Some(&file), Some(dir.path()), &[], named_files);
    assert!(with(NamedFiles::All).unwrap_err().to_string().contains("absent"));

    let [first, second] = [(); 2].map(|()| with(NamedFiles::None).unwrap());
    assert!(matches!(first.clients[0].admits, Admits::Password(_)));
    assert_ne!(first.clients[0].admits, second.clients[0].admits);
    assert_ne!(first.admin.token, second.admin.token);
}
