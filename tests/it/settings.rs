//! How the binary finds its settings and state, and how it reports bad ones.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use tempfile::TempDir;

const USER_FILE: &str = ".config/crawlgate/crawlgate.toml";

/// A home directory whose own settings file hides the machine's.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        let home = Self(TempDir::new().expect("a temporary directory"));
        home.write(USER_FILE, "");
        home
    }

    fn path(&self) -> String {
        self.0.path().canonicalize().expect("it exists").display().to_string()
    }

    fn write(&self, file: &str, text: &str) {
        let path = self.0.path().join(file);
        fs::create_dir_all(path.parent().expect("it is in the home")).expect("a writable home");
        fs::write(path, text).expect("a writable home");
    }

    /// Runs `config check`. `~` in a variable stands for the home.
    fn check(&self, args: &[&str], vars: &[(&str, &str)]) -> Output {
        Command::new(env!("CARGO_BIN_EXE_crawlgate"))
            .args(["config", "check"])
            .args(args)
            .current_dir(self.path())
            .env_clear()
            .env("HOME", self.path())
            .envs(vars.iter().map(|(name, value)| (name, value.replace('~', &self.path()))))
            .output()
            .expect("the binary runs")
    }

    fn text(&self, output: &[u8]) -> String {
        String::from_utf8_lossy(output).replace(&self.path(), "~")
    }

    #[track_caller]
    fn assert_finds(&self, args: &[&str], vars: &[(&str, &str)], file: &str, state: &str) {
        let output = self.check(args, vars);
        assert!(output.status.success(), "{}", self.text(&output.stderr));
        let expected = format!("settings: ~/{file} (valid)\nstate:    ~/{state}\n");
        assert_eq!(self.text(&output.stdout), expected);
    }
}

#[test]
fn the_settings_file_comes_from_the_flag_then_the_variable_then_xdg() {
    let home = Home::new();
    for file in ["flag.toml", "var.toml", "xdg/crawlgate/crawlgate.toml"] {
        home.write(file, "");
    }
    let state = ".local/state/crawlgate";
    let vars = [("CRAWLGATE_CONFIG", "var.toml"), ("XDG_CONFIG_HOME", "~/xdg")];
    home.assert_finds(&["--config", "flag.toml"], &vars, "flag.toml", state);
    home.assert_finds(&[], &vars, "var.toml", state);
    home.assert_finds(&[], &vars[1..], "xdg/crawlgate/crawlgate.toml", state);
    home.assert_finds(&[], &[], USER_FILE, state);
}

#[test]
fn the_state_directory_comes_from_the_flag_then_the_file_then_systemd_then_xdg() {
    let home = Home::new();
    let vars = [("STATE_DIRECTORY", "~/unit:~/second"), ("XDG_STATE_HOME", "~/xdg")];
    home.assert_finds(&[], &vars[1..], USER_FILE, "xdg/crawlgate");
    home.assert_finds(&[], &vars, USER_FILE, "unit");
    home.write(USER_FILE, "state_dir = 'beside'");
    home.assert_finds(&[], &vars, USER_FILE, ".config/crawlgate/beside");
    home.assert_finds(&["--state-dir", "flag"], &vars, USER_FILE, "flag");
    assert!(!Path::new(&home.path()).join("flag").exists(), "a check writes nothing");
}

#[test]
fn empty_variables_and_relative_xdg_directories_are_ignored() {
    let vars = [
        ("CRAWLGATE_CONFIG", ""),
        ("STATE_DIRECTORY", ""),
        ("XDG_CONFIG_HOME", ""),
        ("XDG_STATE_HOME", "relative"),
    ];
    Home::new().assert_finds(&[], &vars, USER_FILE, ".local/state/crawlgate");
}

#[test]
fn bad_settings_get_one_line_and_exit_2() {
    let home = Home::new();
    home.write("typo.toml", "[pacing]\r\n\r\ndealy = '2s'\r\n");
    home.write("open.toml", "# everywhere\nlisten = '0.0.0.0:3128'\n");
    for (file, start, end) in [
        ("typo.toml", "~/typo.toml:3: unknown key `pacing.dealy`", "did you mean `delay`?"),
        ("open.toml", "~/open.toml:2: listening on 0.0.0.0:3128", "or listen on 127.0.0.1"),
        ("absent.toml", "~/absent.toml: cannot read the file", "check the path"),
        (".config", "~/.config: cannot read the file", "check the path"),
        ("/dev/zero", "/dev/zero: the file is not under 64 MiB", "check the path"),
    ] {
        let output = home.check(&["--config", file], &[]);
        let message = home.text(&output.stderr);
        assert_eq!((output.status.code(), message.lines().count()), (Some(2), 1), "{message}");
        assert!(message.starts_with(&format!("crawlgate: {start}")), "{message}");
        assert!(message.trim_end().ends_with(end), "{message}");
        assert!(output.stdout.is_empty());
    }
}
