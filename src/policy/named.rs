//! Enums whose variants each have one name, which settings, records and messages all use.

/// Declares an enum with lines such as `AiTrain = "ai-train",`. The enum gets `ALL` and `as_str`,
/// and is displayed, serialized and read from the settings by those names.
macro_rules! named_enum {
    ($(#[$meta:meta])* pub enum $name:ident {
        $($(#[$doc:meta])* $variant:ident = $text:literal,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$doc])* #[serde(rename = $text)] $variant,)*
        }

        impl $name {
            pub const ALL: [Self; [$($text),*].len()] = [$(Self::$variant),*];

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }
        }

        impl $crate::policy::named::Named for $name {
            const VARIANTS: &[Self] = &Self::ALL;
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }
    };
}

pub(crate) use named_enum;

/// An enum that [`named_enum`] made.
pub trait Named: Copy + std::fmt::Display + 'static {
    const VARIANTS: &[Self];
}
