//! Checks what a backend enforces against what the caller accepts.

use crate::{Enforcement, Error, Level, Restriction, Result};

/// The caller's waivers and demands.
#[derive(Debug, Clone, Default)]
pub(crate) struct Demands {
    pub(crate) waived: Vec<Restriction>,
    pub(crate) in_kernel: Vec<Restriction>,
}

impl Demands {
    /// `is_watching` says that the sandbox has a policy or an audit trail.
    pub(crate) fn check(&self, enforcement: &Enforcement, is_watching: bool) -> Result<()> {
        for restriction in Restriction::all() {
            let safeguard = enforcement.get(restriction);
            let does_not_apply = match restriction {
                Restriction::Landlock => safeguard.is_none(),
                Restriction::Programs => !is_watching,
                _ => false,
            };
            let (needed, way_out) = if self.in_kernel.contains(&restriction) {
                (Level::Kernel, "stop requiring kernel enforcement of it")
            } else if self.waived.contains(&restriction) || does_not_apply {
                continue;
            } else {
                (Level::Monitored, "waive it by name")
            };
            let level = enforcement.level(restriction);
            if level < needed {
                let mechanism =
                    safeguard.map_or("the backend does not report it", |found| &found.mechanism);
                let fix = safeguard.and_then(|found| found.fix.as_deref());
                return Err(Error::Unenforceable {
                    restriction,
                    reason: format!("it is {level} ({mechanism})"),
                    fix: fix.map_or_else(|| way_out.into(), |fix| format!("{fix}, or {way_out}")),
                });
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Safeguard;

    fn with_memory(level: Option<Level>) -> Enforcement {
        let level_of = |restriction| {
            if restriction == Restriction::Memory { level } else { Some(Level::Kernel) }
        };
        Restriction::all()
            .filter_map(|each| Some(Safeguard::new(each, level_of(each)?, "test")))
            .collect()
    }

    #[test]
    fn an_absent_or_unreported_restriction_fails_unless_waived_by_its_own_name() {
        for enforcement in [with_memory(Some(Level::Absent)), with_memory(None)] {
            let waiving = |restriction| Demands { waived: vec![restriction], ..Demands::default() };
            assert!(waiving(Restriction::Memory).check(&enforcement, true).is_ok());
            let error = waiving(Restriction::Disk).check(&enforcement, true).unwrap_err();
            assert!(matches!(error, Error::Unenforceable { restriction: Restriction::Memory, .. }));
        }
    }

    #[test]
    fn monitoring_is_enough_unless_the_kernel_is_demanded() {
        let strict = Demands { in_kernel: vec![Restriction::Memory], ..Demands::default() };
        assert!(Demands::default().check(&with_memory(Some(Level::Monitored)), true).is_ok());
        assert!(strict.check(&with_memory(Some(Level::Monitored)), true).is_err());
        assert!(strict.check(&with_memory(Some(Level::Kernel)), true).is_ok());
    }
}
