//! Every key there is, and what to suggest for one that is not.

/// Each table with its keys. The top level has no name.
pub const TABLES: &[(&str, &str)] = &[
    ("", "listen transparent state_dir agents purposes mode"),
    ("robots", "ttl miss_ttl fetch_timeout on_unreachable cache_size"),
    ("pacing", "delay burst concurrency max_wait group_by crawl_delay_cap"),
    ("upstream", "allow allow_loopback via connect_timeout read_timeout ca_file parent hosts"),
    ("tls", "ca_cert ca_key"),
    ("audit", "path rotate_size redact_query keep"),
    ("admin", "listen token token_file"),
    ("fleet", "url on_outage prefix ca_file timeout"),
    (
        "limits",
        "connections connections_per_client queued queued_per_host robots_fetches idle_upstream \
         header_size url_size idle_timeout handshake_timeout client_timeout drain_timeout",
    ),
    (
        "client",
        "name password password_file networks agents user_agent purposes mode max_wait \
         pace_subresources",
    ),
    ("site", "hosts block exempt tunnel delay concurrency on_unreachable"),
];

pub fn is_known(table: &str, key: &str) -> bool {
    keys_of(table).any(|known| known == key)
}

/// The mend for an unknown key: the nearest real one, which may be in another table.
pub fn suggest(table: &str, key: &str) -> String {
    let key = key.to_lowercase().replace('-', "_");
    let nearest = |table| {
        let scored = keys_of(table).map(|known| (strsim::jaro_winkler(&key, known), known));
        scored.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default()
    };
    // A slip of the fingers is likelier than a slip and a wrong table at once.
    const HOME_ADVANTAGE: f64 = 0.1;
    let (score, known) = nearest(table);
    let mut best = (score + HOME_ADVANTAGE, table, known);
    for &(other, _) in TABLES {
        let (score, known) = nearest(other);
        if score > best.0 {
            best = (score, other, known);
        }
    }
    match best {
        (_, home, known) if home == table => format!("did you mean `{known}`?"),
        (_, "", known) => format!("did you mean `{known}`, which goes above the first [table]?"),
        (_, home, known) => format!("did you mean `{known}`, which goes under {}?", header(home)),
    }
}

/// The line that opens a table.
pub fn header(table: &str) -> String {
    match table {
        "client" | "site" => format!("[[{table}]]"),
        _ => format!("[{table}]"),
    }
}

fn keys_of(table: &str) -> impl Iterator<Item = &'static str> {
    let own = TABLES.iter().filter(move |(name, _)| *name == table);
    let nested = TABLES[1..].iter().filter(move |_| table.is_empty()).map(|(name, _)| *name);
    own.flat_map(|(_, keys)| keys.split(' ')).chain(nested)
}
