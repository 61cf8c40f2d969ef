//! `crawlgate identity`: the key that signs requests, and what sites need to verify them. `publish`
//! signs a directory of the keys, and writes it to a folder with a [`page`] for site owners.

mod crawler;
mod page;

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::io::{self, Write};
use std::path::{self, Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use clap::Subcommand;
use jiff::{SignedDuration, Timestamp};

use super::args::GlobalArgs;
use super::output::warn;
use crate::config::Settings;
use crate::identity::{CLOCK_SKEW, Directory, Key};
use crate::policy::client::Client;
use crate::policy::identity::DIRECTORY_PATH;
use crate::target::Origin;
use crate::{state, text};

const NGINX_FILE: &str = "nginx.conf";
const HEADERS_FILE: &str = "_headers";
const PAGE_FILE: &str = "index.html";
/// Marks each file that has room for a comment. A file without the mark is the operator's own.
const MARK: &str = "Written by crawlgate identity publish";
/// How long the key directory's signature is valid.
const LIFETIME: SignedDuration = SignedDuration::from_hours(365 * 24);

#[derive(Subcommand)]
pub enum Command {
    /// Make a signing key
    Keygen {
        /// The file to write the key to, which must not exist yet
        #[arg(value_name = "FILE")]
        file: PathBuf,
    },
    /// Write the key directory, its response headers and a page for site owners
    Publish {
        /// The folder to write, which is made if need be
        #[arg(value_name = "DIR")]
        dir: PathBuf,
        /// Publish the identity of this [[client]], in place of the one under [identity]
        #[arg(long, value_name = "NAME")]
        client: Option<String>,
    },
}

pub fn run(command: Command, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    match command {
        Command::Keygen { file } => keygen(&path::absolute(file)?),
        Command::Publish { dir, client } => {
            publish(&path::absolute(dir)?, client.as_deref(), global)
        }
    }?;
    Ok(ExitCode::SUCCESS)
}

fn keygen(file: &Path) -> anyhow::Result<()> {
    let key = Key::create(file)?;
    let id = key.id();
    let path = toml::Value::from(file.to_string_lossy().as_ref());
    writeln!(
        io::stdout(),
        "Made the key {id}.\n\n\
         Add it to the settings, with an HTTPS origin of your own:\n  \
         [identity]\n  url = \"https://bot.example\"\n  key_file = {path}\n\n\
         Then run `crawlgate identity publish DIR`, and serve that folder there."
    )?;
    Ok(())
}

fn publish(dir: &Path, client: Option<&str>, global: &GlobalArgs) -> anyhow::Result<()> {
    let settings = global.settings()?;
    let top = settings.implicit_client();
    let all = || settings.clients.iter().map(AsRef::as_ref);
    let origin = match client {
        Some(name) => origin_of(settings.client(name)?)
            .with_context(|| format!("the client {name:?} does not sign; give it an `identity`"))?,
        None => origin_of(&top).or_else(|| all().find_map(origin_of)).context(
            "no identity is set; make a key with `crawlgate identity keygen FILE`, and set `url` \
             and `key_file` under [identity]",
        )?,
    };
    let is_published = |client: &&Client| origin_of(client) == Some(origin);
    // `run` signs with the top level's key, even if no client does.
    let signers: Vec<_> = all().chain([&top]).filter(is_published).collect();
    let keys = read_keys(&signers)?;
    let described = &signers[..all().filter(is_published).count().max(1)];

    let now = Timestamp::now();
    let expires = now + LIFETIME;
    let directory = Directory::new(origin, &keys, now - CLOCK_SKEW, expires)?;
    write_folder(dir, &directory, &page::render(&settings, origin, described, &keys)?)?;
    print_next_steps(dir, origin, &keys, expires)?;
    warn_of_gaps(&settings, origin, described);
    Ok(())
}

fn origin_of(client: &Client) -> Option<&Origin> {
    Some(&client.identity.as_ref()?.url)
}

/// Reads the keys in use and then the previous keys, each once.
fn read_keys(clients: &[&Client]) -> anyhow::Result<Vec<Key>> {
    let identities = || clients.iter().filter_map(|client| client.identity.as_deref());
    let files = identities().map(|it| &it.key_file);
    let files = files.chain(identities().flat_map(|it| &it.previous_keys));
    let mut keys = files.map(|file| Key::read(file)).collect::<Result<Vec<_>, _>>()?;
    let mut seen = HashSet::new();
    keys.retain(|key| seen.insert(key.id().to_owned()));
    Ok(keys)
}

/// Writes the files, and refuses to replace any that are not from an earlier publication.
fn write_folder(dir: &Path, directory: &Directory, page: &str) -> anyhow::Result<()> {
    let keys_file = DIRECTORY_PATH.trim_start_matches('/');
    let files = [
        (NGINX_FILE, &*nginx_snippet(directory)),
        (HEADERS_FILE, &*headers_file(directory)),
        (PAGE_FILE, page),
        (keys_file, &*directory.body),
    ];
    let is_marked = |name| fs::read(dir.join(name)).is_ok_and(|it| text::lossy(&it).contains(MARK));
    for (name, _) in files {
        let is_ours = is_marked(if name == keys_file { NGINX_FILE } else { name });
        ensure!(
            is_ours || !dir.join(name).exists(),
            "{} is not from an earlier `identity publish`; publish to an empty folder, and copy \
             what you need",
            dir.join(name).display()
        );
    }
    for (name, content) in files {
        let path = dir.join(name);
        (path.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| state::replace(&path, content.as_bytes(), state::PUBLIC))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

fn nginx_snippet(Directory { headers, .. }: &Directory) -> String {
    let lines = headers.iter().map(|(name, value)| format!("    add_header {name} '{value}';\n"));
    format!(
        "# {MARK}. Include it in the server block whose root is this folder.\n\
         location = {DIRECTORY_PATH} {{\n    default_type {};\n    gzip off;\n{}}}\n",
        Directory::MEDIA_TYPE,
        lines.collect::<String>()
    )
}

fn headers_file(Directory { headers, .. }: &Directory) -> String {
    let lines = headers.iter().map(|(name, value)| format!("  {name}: {value}\n"));
    format!(
        "# {MARK}.\n{DIRECTORY_PATH}\n  Content-Type: {}\n{}",
        Directory::MEDIA_TYPE,
        lines.collect::<String>()
    )
}

fn print_next_steps(
    dir: &Path,
    origin: &Origin,
    keys: &[Key],
    expires: Timestamp,
) -> io::Result<()> {
    let mut out = io::stdout().lock();
    writeln!(out, "Wrote {} for {origin}.", dir.display())?;
    keys.iter().try_for_each(|key| writeln!(out, "  key {}", key.id()))?;
    writeln!(
        out,
        "The directory's signature expires on {}. Publish again before then, and whenever the \
         settings change.\n\n\
         Next:\n  \
         1. Serve the folder, with its hidden .well-known, at {origin}/ and with no redirect.\n     \
         With nginx, include {NGINX_FILE} in that server's block, and reload nginx.\n     \
         On a host that reads a {HEADERS_FILE} file, upload the folder as it is.\n  \
         2. See that the answer has a Signature header:\n     \
         curl -i {origin}{DIRECTORY_PATH}\n  \
         3. Register that URL where it is asked for, as with Cloudflare and Shopify.\n  \
         4. If the key is new, run `crawlgate reload`.",
        expires.strftime("%F"),
    )
}

fn warn_of_gaps(settings: &Settings, origin: &Origin, described: &[&Client]) {
    if settings.identity.name.is_none() || settings.identity.contact.is_none() {
        warn("site owners need to know whom to write to; set identity.name and identity.contact");
    }
    if described.iter().any(|client| client.user_agent.is_none()) {
        warn("the page cannot say which User-Agent sites see; set user_agent");
    }
    let mut others = BTreeSet::new();
    for client in settings.clients.iter() {
        if let Some((other, name)) = origin_of(client).zip(client.name.as_ref())
            && other != origin
            && others.insert(other.to_string())
        {
            warn(format_args!(
                "{other} needs a folder of its own; publish it with --client {name}"
            ));
        }
    }
}
