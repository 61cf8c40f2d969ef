//! The macro that declares a table of settings.

/// Declares a struct with one field per key, and from the same lines its `Default`, its list of
/// keys, its reader and its restart check. Each key is written as:
///
/// ```text
/// name: Type = reader(parser) or default, restart;
/// ```
///
/// - `reader` is a method of [`Table`](super::table::Table), such as `get`, `list` or `path`.
/// - Without `or default`, the type is an `Option`.
/// - `restart` marks a key that a reload cannot apply.
///
/// The top level also has `sections`, which are its `[tables]`, and `computed` fields, which are
/// not keys and start at their `Default`.
macro_rules! declare_table {
    (
        $(#[$meta:meta])*
        pub struct $name:ident = $table:literal {$(
            $(#[$doc:meta])*
            $key:ident: $type:ty = $reader:ident($($argument:expr)?)
                $(or $default:expr)? $(, $restart:ident)?;
        )*}
        $(sections { $($section:ident: $section_type:ty;)* })?
        $(computed { $($(#[$computed_doc:meta])* $computed:ident: $computed_type:ty;)* })?
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name {
            $($(#[$doc])* pub $key: $type,)*
            $($(pub $section: $section_type,)*)?
            $($($(#[$computed_doc])* pub $computed: $computed_type,)*)?
        }

        impl Default for $name {
            fn default() -> Self {
                Self {
                    $($key: declare_table!(@default $($default)?),)*
                    $($($section: Default::default(),)*)?
                    $($($computed: Default::default(),)*)?
                }
            }
        }

        impl $crate::config::table::Declared for $name {
            const KEYS: $crate::config::schema::TableKeys =
                $crate::config::schema::TableKeys { table: $table, keys: &[$(stringify!($key)),*] };
            const SECTIONS: &[$crate::config::schema::TableKeys] =
                &[$($(<$section_type>::KEYS),*)?];

            fn read(
                table: &$crate::config::table::Table<'_>,
            ) -> Result<Self, $crate::config::error::Error> {
                Ok(Self {
                    $($key: table.$reader(stringify!($key) $(, $argument)?)?
                        $(.unwrap_or_else(|| $default))?,)*
                    $($($section: Declared::read(&table.section(<$section_type>::KEYS.table)?)?,)*)?
                    $($($computed: Default::default(),)*)?
                })
            }

            fn restart_keys_changed(&self, new: &Self) -> Vec<&'static str> {
                let keys = [$((
                    concat!($table, ".", stringify!($key)).trim_start_matches('.'),
                    declare_table!(@is $($restart)?) && self.$key != new.$key,
                )),*];
                (keys.into_iter().filter_map(|(key, changed)| changed.then_some(key)))
                    $($(.chain(self.$section.restart_keys_changed(&new.$section)))*)?
                    .collect()
            }
        }
    };
    (@default) => { None };
    (@default $default:expr) => { $default };
    (@is) => { false };
    (@is restart) => { true };
}

pub(super) use declare_table;
