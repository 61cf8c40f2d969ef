//! Which keys exist, and what to suggest for one that does not.

/// The keys of one table. The top level has an empty name.
#[derive(Clone, Copy)]
pub struct TableKeys {
    pub table: &'static str,
    pub keys: &'static [&'static str],
}

pub struct Schema {
    /// The top level, and each `[table]`.
    pub tables: Vec<TableKeys>,
    /// Each `[[table]]`.
    pub repeated: Vec<TableKeys>,
    /// Each table that is the value of a key, under that key's full name.
    pub inline: Vec<TableKeys>,
}

impl Schema {
    pub fn all(&self) -> impl Iterator<Item = &TableKeys> {
        self.tables.iter().chain(&self.repeated).chain(&self.inline)
    }

    pub fn has_key(&self, table: &str, key: &str) -> bool {
        self.keys_of(table).any(|known| known == key)
    }

    pub fn is_repeated(&self, table: &str) -> bool {
        self.repeated.iter().any(|it| it.table == table)
    }

    /// The line that opens a table.
    pub fn header(&self, table: &str) -> String {
        match self.is_repeated(table) {
            true => format!("[[{table}]]"),
            false => format!("[{table}]"),
        }
    }

    /// The hint for an unknown key: a similar one if there is any, and else the table's keys.
    pub fn hint(&self, table: &str, key: &str, is_set_arg: bool) -> String {
        let Some((home, known)) = self.nearest(table, key) else {
            let keys = self.keys_of(table).collect::<Vec<_>>().join(", ");
            return match table {
                "" => format!("the top-level keys and tables are {keys}"),
                _ => format!("the keys of {} are {keys}", self.header(table)),
            };
        };
        match home {
            _ if is_set_arg && !self.is_repeated(home) => {
                format!("did you mean `{}`?", dotted(home, known))
            }
            _ if home == table => format!("did you mean `{known}`?"),
            "" => format!("did you mean `{known}`, which goes above the first [table]?"),
            _ => format!("did you mean `{known}`, which goes under {}?", self.header(home)),
        }
    }

    /// A typo is likelier than a wrong table, so a similar key of the same table wins.
    fn nearest(&self, table: &str, key: &str) -> Option<(&'static str, &'static str)> {
        let key = key.to_lowercase().replace('-', "_");
        self.all()
            .flat_map(|it| self.keys_of(it.table).map(|known| (it.table, known)))
            .filter_map(|(home, known)| Some((home, known, distance_if_near(&key, known)?)))
            .min_by_key(|&(home, _, distance)| (home != table, distance))
            .map(|(home, known, _)| (home, known))
    }

    /// The names of the other tables count as keys of the top level.
    fn keys_of(&self, table: &str) -> impl Iterator<Item = &'static str> {
        let own = self.all().filter(move |it| it.table == table).flat_map(|it| it.keys).copied();
        let nested = self.tables.iter().chain(&self.repeated).map(|it| it.table);
        own.chain(nested.filter(move |name| table.is_empty() && !name.is_empty()))
    }
}

/// A key's full name, as in `pacing.delay`.
pub fn dotted(table: &str, key: &str) -> String {
    match table {
        "" => key.to_owned(),
        _ => format!("{table}.{key}"),
    }
}

/// Keys are near if at most a third of their letters differ, or if `key` is `known` with words left
/// out, as `timeout` is for `read_timeout`.
fn distance_if_near(key: &str, known: &str) -> Option<usize> {
    let distance = strsim::osa_distance(key, known);
    let is_shortened = key.split('_').all(|word| known.split('_').any(|it| it == word));
    (is_shortened || distance * 3 <= key.len().max(known.len())).then_some(distance)
}
