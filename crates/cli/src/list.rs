//! An option's value that has several items, separated by commas.

use std::str::FromStr;

/// Unlike clap's own splitting, this passes over spaces and spare commas.
#[derive(Clone)]
pub struct List<T>(Vec<T>);

impl<T> List<T> {
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }
}

impl<T: FromStr<Err = String>> FromStr for List<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let items = control::parse_list(text, ',')?;
        if items.is_empty() { Err("expected at least one item".into()) } else { Ok(Self(items)) }
    }
}

impl<T> IntoIterator for List<T> {
    type Item = T;
    type IntoIter = std::vec::IntoIter<T>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}
