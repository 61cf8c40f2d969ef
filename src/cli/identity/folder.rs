//! The files of a published identity.

use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};

use crate::identity::Directory;
use crate::policy::identity::DIRECTORY_PATH;
use crate::{state, text};

pub const NGINX_FILE: &str = "nginx.conf";
pub const HEADERS_FILE: &str = "_headers";
const PAGE_FILE: &str = "index.html";
/// Marks each file that has room for a comment. A file without the mark is the operator's own.
pub const MARK: &str = "Written by crawlgate identity publish";

/// Writes the files, and refuses to replace any that are not from an earlier publication.
pub fn write(dir: &Path, directory: &Directory, page: &str) -> anyhow::Result<()> {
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
