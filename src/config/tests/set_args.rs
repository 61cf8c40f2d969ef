//! `--set KEY=VALUE`.

use super::*;
use crate::config::files::SettingsFile;

fn parse_with(text: &str, set_args: &[&str]) -> Result<Settings, Error> {
    let set_args: Vec<_> = set_args.iter().map(ToString::to_string).collect();
    let file = SettingsFile::from_text(text, Path::new("/base"));
    let settings = Settings::from_file(&file, None, &set_args, NamedFiles::All)?;
    Ok(Settings { sha256: Sha256::default(), ..settings })
}

#[test]
fn a_set_arg_means_what_its_line_in_the_file_would() {
    for (argument, line) in [
        ("pacing.delay=200ms", "pacing.delay = '200ms'"),
        (" pacing.delay = 0.2 ", "pacing.delay = '200ms'"),
        ("pacing.delay=\"200ms\"", "pacing.delay = '200ms'"),
        ("pacing={ burst = 3 }", "pacing.burst = 3"),
        ("limits.queued=1_000", "limits.queued = 1000"),
        ("upstream.via=true", "upstream.via = true"),
        ("admin.token=4711", "admin.token = '4711'"),
        ("admin.token=0x1_0", "admin.token = '0x1_0'"),
        ("admin.token=true", "admin.token = 'true'"),
        ("admin.token=1 #b,c]==", "admin.token = '1 #b,c]=='"),
        ("fleet.prefix=2031-01-01", "fleet.prefix = '2031-01-01'"),
        ("fleet.url=redis://:p@a.test:1/0", "fleet.url = 'redis://:p@a.test:1/0'"),
        ("agents=OtterBot", "agents = ['OtterBot']"),
        ("agents=360", "agents = ['360']"),
        ("agents=['A', 'B']", "agents = ['A', 'B']"),
        ("audit.redact_query=[]", "audit.redact_query = []"),
        ("audit.path=-", "audit.path = '-'"),
        ("listen=127.0.0.1:0", "listen = '127.0.0.1:0'"),
        ("listen=[::1]:0", "listen = '[::1]:0'"),
        ("upstream.hosts.\"a.test\"=127.0.0.1", "upstream.hosts.'a.test' = '127.0.0.1'"),
        ("upstream.hosts.*.test:443=[::1]", "upstream.hosts.'*.test:443' = '::1'"),
        ("site=[{ hosts = '*', block = true }]", "[[site]]\nhosts = '*'\nblock = true"),
    ] {
        let settings = parse_with("", &[argument]).unwrap();
        let settings = Settings { overridden: Vec::new(), ..settings };
        assert_eq!(settings, parse_with(line, &[]).unwrap(), "{argument}");
    }
}

#[test]
fn a_set_arg_replaces_only_its_own_key_and_the_last_one_wins() {
    let file = "[pacing]\ndelay = 'bad'\nburst = 4\n[[client]]\nname = 'a'\n\
        [upstream.hosts]\n'A.test' = '127.0.0.1'\n'b.test' = '127.0.0.1'";
    let set_args =
        ["pacing.delay=1", "pacing.delay=2", "mode=report", "upstream.hosts.a.test=127.0.0.2"];
    let settings = parse_with(file, &set_args).unwrap();
    assert_eq!((settings.pacing.delay.unwrap().as_secs(), settings.pacing.burst.get()), (2, 4));
    assert_eq!(settings.clients[0].mode, Mode::Report);
    let address = |host: &str| settings.upstream.hosts.lookup(&host.parse().unwrap(), 80).unwrap();
    assert_eq!(address("a.test").to_string(), "127.0.0.2:80");
    assert_eq!(address("b.test").to_string(), "127.0.0.1:80");
}

#[test]
fn a_token_and_a_token_file_replace_each_other() {
    let settings = parse_with("admin.token_file = 'absent'", &["admin.token=new"]).unwrap();
    assert_eq!(settings.admin.token.unwrap().expose(), "new");

    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("token"), "new").unwrap();
    let argument = format!("admin.token_file={}", dir.path().join("token").display());
    let settings = parse_with("admin.token = 'old'", &[&argument]).unwrap();
    assert_eq!(settings.admin.token.unwrap().expose(), "new");
}

#[test]
fn a_path_in_a_set_arg_starts_from_the_working_directory() {
    let settings = parse_with("tls.ca_cert = 'c'", &["tls.ca_key=k"]).unwrap();
    assert_eq!(settings.tls.ca_cert.unwrap(), Path::new("/base/c"));
    assert_eq!(settings.tls.ca_key.unwrap(), env::current_dir().unwrap().join("k"));
}

#[test]
fn an_error_in_a_set_arg_names_its_key_in_place_of_a_line() {
    for (argument, expected) in [
        ("pacing.delay=soon", "`pacing.delay` must be a duration"),
        ("pacing.delay=", "`pacing.delay` must be a duration"),
        ("pacing.burst=0", "a whole number from 1"),
        ("upstream.via=yes", "true or false"),
        ("pacing.dealy=1", "unknown key `pacing.dealy`; did you mean `pacing.delay`?"),
        ("delay=1", "did you mean `pacing.delay`?"),
        ("pacng.delay=1", "did you mean `pacing`?"),
        ("pacing=1", "write --set pacing.KEY=VALUE"),
        ("mode.strict=1", "`mode` is not a table"),
        ("site.delay=1", "many [[site]] entries"),
        ("client=otter", "write --set 'client=[{"),
        ("site=[{ block = true }]", "has no hosts"),
        ("agents=A,B", "write a list as TOML"),
        ("audit.redact_query=[sid]", "write a list as TOML"),
        ("audit.redact_query=[1]", "must be one line of text"),
        ("fleet.prefix='a", "check its quotes"),
        ("admin.token=", "is empty"),
        ("listen=0.0.0.0:1", "open proxy"),
        ("tls.ca_key=k", "set both or neither"),
        ("upstream.hosts.a.test=b.test", "must be an IP address"),
    ] {
        let error = parse_with("mode = 'report'", &[argument, "robots.ttl=1"]).unwrap_err();
        let (message, key) = (error.to_string(), argument.split_once('=').unwrap().0);
        let names_key = message.starts_with(&format!("--set {key}: "));
        assert!(names_key && message.contains(expected), "{argument}\n{message}");
    }
}

#[test]
fn an_error_in_the_file_keeps_its_line_beside_a_set_arg() {
    for (text, argument) in [
        ("[pacing]\nburst = 0", "pacing.delay=1"),
        ("[pacing]\ndealy = 0", "pacing.delay=1"),
        ("[upstream.hosts]\n'b.test' = 'x'", "upstream.hosts.a.test=::1"),
    ] {
        let message = parse_with(text, &[argument]).unwrap_err().to_string();
        assert!(message.starts_with("line 2: "), "{message}");
    }
}

#[test]
fn an_error_in_a_set_arg_shows_no_secret() {
    for argument in [
        "4711",
        "admin.token:4711",
        "admin.token:4711==",
        "admin.token 4711=",
        "admin.tokn=4711",
        "admin.token=[4711]",
        "admin.token=\"4711",
        "admin.token=47\n4711",
        "admin=4711",
        "client.password=4711",
        "client=[{name=a,password=4711}]",
        "client=[{ name = 'a', password = 4711 }]",
        "fleet.url=http://:4711@a",
        "upstream.parent=me:4711@p",
        "listen=http://me:4711@p",
        "redis://:4711@a.test/?b=c",
    ] {
        let message = parse_with("", &[argument]).unwrap_err().to_string();
        assert!(message.starts_with("--set") && !message.contains("4711"), "{message}");
    }
}
