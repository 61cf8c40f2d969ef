//! The layers of docs/architecture.md, checked against the source.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The files under `path` that are part of the product.
fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        _ if name(path).starts_with("test") => Vec::new(),
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => {
            path.extension().filter(|it| *it == "rs").map(|_| path.into()).into_iter().collect()
        }
    }
}

fn name(path: &Path) -> String {
    path.file_stem().unwrap().to_str().unwrap().into()
}

/// The first segment of each path that begins with `prefix`, outside comments and unit tests.
fn imported(file: &Path, prefix: &str) -> BTreeSet<String> {
    let text = fs::read_to_string(file).unwrap();
    let lines = text.lines().take_while(|line| *line != "mod tests {");
    let code: String = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
    let first_segment = |path: &str| {
        let mut words = path.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_');
        words.next().unwrap().to_owned()
    };
    (code.split(prefix).skip(1))
        .flat_map(|rest| match rest.strip_prefix('{') {
            Some(list) => list.split(';').next().unwrap().split(',').map(first_segment).collect(),
            None => vec![first_segment(rest)],
        })
        .collect()
}

#[test]
fn a_module_imports_only_from_the_rows_below_its_own() {
    let page = fs::read_to_string(root().join("docs/architecture.md")).unwrap();
    let map = page.split("## Modules").nth(1).unwrap().split("\n## ").next().unwrap();
    let rows = map.lines().filter_map(|line| line.strip_prefix("| `")?.split('|').next());
    let modules = |row: &str| {
        row.split(['`', ' ', ','])
            .map(|it| it.trim_end_matches(".rs").trim_end_matches('/').to_owned())
            .collect()
    };
    let rows: Vec<Vec<String>> = rows.map(modules).collect();
    let row_of = |module: &str| {
        let row = rows.iter().position(|row| row.iter().any(|it| it == module));
        row.unwrap_or_else(|| panic!("{module} is not in docs/architecture.md"))
    };
    for entry in fs::read_dir(root().join("src")).unwrap() {
        let path = entry.unwrap().path();
        let module = name(&path);
        for file in sources(&path).into_iter().filter(|_| !["lib", "main"].contains(&&*module)) {
            for used in imported(&file, "crate::").into_iter().filter(|it| !it.is_empty()) {
                assert!(
                    used == module || row_of(&used) > row_of(&module),
                    "{file:?} imports {used}"
                );
            }
        }
    }
}
