//! Turning the addresses of a stack into functions, files and lines.

use std::collections::HashMap;
use std::fmt;

use addr2line::Loader;
use control::{Frame, Name};
use serde::Serialize;

/// The first three are unknown where the module lacks symbols or debug information.
#[derive(Serialize)]
pub struct Place {
    function: Option<Name>,
    file: Option<Name>,
    line: Option<u32>,
    module: Name,
    address: u32,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ", self.function.clone().unwrap_or("?".into()))?;
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "({file}:{line})"),
            _ => write!(f, "({}+{:#x})", self.module, self.address),
        }
    }
}

#[derive(Default)]
pub struct Symbols(HashMap<String, Option<Loader>>);

impl Symbols {
    /// Inlined calls get places of their own. What called `main` is left out.
    pub fn resolve(&mut self, stack: &[Frame]) -> Vec<Place> {
        let mut places: Vec<_> = stack.iter().flat_map(|frame| self.places(frame)).collect();
        let main = places.iter().position(|place| place.function == Some("main".into()));
        places.truncate(main.map_or(usize::MAX, |at| at + 1));
        places
    }

    fn places(&mut self, Frame { module, address }: &Frame) -> Vec<Place> {
        let loader = &*self.0.entry(module.clone()).or_insert_with(|| Loader::new(module).ok());
        let (probe, mut places) = (u64::from(*address), Vec::new());
        let place = |function: Option<&str>, location: Option<addr2line::Location>| Place {
            function: function.map(Name::from),
            file: location.as_ref().and_then(|it| it.file).map(Name::from),
            line: location.and_then(|it| it.line),
            module: module.as_str().into(),
            address: *address,
        };
        let mut frames = loader.as_ref().and_then(|loader| loader.find_frames(probe).ok());
        while let Some(Ok(Some(frame))) = frames.as_mut().map(|frames| frames.next()) {
            let function = frame.function.as_ref().and_then(|name| name.demangle().ok());
            places.push(place(function.as_deref(), frame.location));
        }
        if places.is_empty() {
            let symbol = loader.as_ref().and_then(|loader| loader.find_symbol(probe));
            let function = symbol.map(|symbol| addr2line::demangle_auto(symbol.into(), None));
            places.push(place(function.as_deref(), None));
        }
        places
    }
}
