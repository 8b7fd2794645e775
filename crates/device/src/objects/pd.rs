//! Protection domains, and the parent and thread domains that wrap them.

use std::sync::Arc;

use queue::PdId;

use super::Number;
use crate::monitor::SingleThread;
use crate::{Context, Error, Kind, Result};

/// Each clone counts as a user.
#[derive(Clone)]
pub struct Pd(Arc<Shared>);

struct Shared {
    number: Number,
    context: Context,
    /// What a parent domain stands for.
    wrapped: Option<(Pd, Option<Td>)>,
}

impl Pd {
    pub fn new(context: &Context) -> Result<Self> {
        let (number, context) = (context.number(Kind::Pd)?, context.clone());
        Ok(Self(Arc::new(Shared { number, context, wrapped: None })))
    }

    pub fn parent(context: &Context, pd: &Pd, td: Option<&Td>) -> Result<Self> {
        context.check_owns(Kind::Pd, pd.context())?;
        td.map(|td| context.check_owns(Kind::Td, &td.0.context)).transpose()?;
        pd.0.wrapped.is_none().then_some(()).ok_or(Error::ParentDomain { wanted: false })?;
        let (number, context) = (context.number(Kind::Pd)?, context.clone());
        [pd.number()].into_iter().chain(td.map(Td::number)).for_each(|it| number.uses(it));
        Ok(Self(Arc::new(Shared { number, context, wrapped: Some((pd.clone(), td.cloned())) })))
    }

    pub(crate) fn check_parent(&self, context: &Context) -> Result<()> {
        context.check_owns(Kind::Pd, self.context())?;
        self.0.wrapped.as_ref().map(drop).ok_or(Error::ParentDomain { wanted: true })
    }

    /// The domain that keys are checked against.
    pub fn id(&self) -> PdId {
        self.0.wrapped.as_ref().map_or(PdId(self.own_id()), |(pd, _)| pd.id())
    }

    /// The check on its thread domain, if there is one.
    pub(crate) fn single_thread(&self) -> Option<Arc<SingleThread>> {
        let (_, td) = self.0.wrapped.as_ref()?;
        td.as_ref()?.0.single_thread.clone()
    }

    pub(crate) fn own_id(&self) -> u32 {
        self.number().get()
    }

    pub(crate) fn number(&self) -> &Number {
        &self.0.number
    }

    pub(crate) fn context(&self) -> &Context {
        &self.0.context
    }

    pub fn retire(&self) -> Result<()> {
        self.number().check_unused(&self.0)
    }
}

/// A promise of use by one thread at a time, which only `--strict` looks at.
#[derive(Clone)]
pub struct Td(Arc<SharedTd>);

struct SharedTd {
    number: Number,
    context: Context,
    single_thread: Option<Arc<SingleThread>>,
}

impl Td {
    pub fn new(context: &Context) -> Result<Self> {
        let number = context.number(Kind::Td)?;
        let single_thread = context.check_single_thread(&number);
        Ok(Self(Arc::new(SharedTd { number, context: context.clone(), single_thread })))
    }

    pub(crate) fn number(&self) -> &Number {
        &self.0.number
    }

    pub fn retire(&self) -> Result<()> {
        self.number().check_unused(&self.0)
    }
}
