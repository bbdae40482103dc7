//! Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Write};

pub(super) const MEDIA_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Family {
    /// After `nodeferry_`.
    name: &'static str,
    kind: &'static str,
    help: &'static str,
}

pub(super) type Labels<'a> = [(&'static str, &'a str)];

/// Takes samples in any order, and prints each family's together.
#[derive(Default)]
pub(super) struct Text(BTreeMap<Family, String>);

impl Family {
    pub(super) const fn counter(name: &'static str, help: &'static str) -> Self {
        Self { name, kind: "counter", help }
    }

    pub(super) const fn gauge(name: &'static str, help: &'static str) -> Self {
        Self { name, kind: "gauge", help }
    }

    pub(super) const fn histogram(name: &'static str, help: &'static str) -> Self {
        Self { name, kind: "histogram", help }
    }
}

impl Text {
    pub(super) fn add(&mut self, family: Family, labels: &Labels<'_>, value: impl Display) {
        self.add_part(family, "", labels, value);
    }

    /// `part` ends the sample's name, as `_sum` does in a histogram.
    pub(super) fn add_part(&mut self, family: Family, part: &str, labels: &Labels<'_>, value: impl Display) {
        let lines = self.0.entry(family).or_default();
        _ = write!(lines, "nodeferry_{}{part}", family.name);
        for (index, (name, value)) in labels.iter().enumerate() {
            let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            _ = write!(lines, "{}{name}=\"{value}\"", if index == 0 { '{' } else { ',' });
        }
        _ = writeln!(lines, "{} {value}", if labels.is_empty() { "" } else { "}" });
    }
}

impl Display for Text {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(Family { name, kind, help }, lines)| {
            write!(formatter, "# HELP nodeferry_{name} {help}\n# TYPE nodeferry_{name} {kind}\n{lines}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn label_cannot_forge_a_sample_and_families_stay_together() {
        let (a, b, mut text) = (Family::gauge("a", "A"), Family::counter("b_total", "B"), Text::default());
        text.add(a, &[("job", "x\\\"} 1\nforged"), ("tenant", "t")], 1.5);
        text.add(b, &[], 2);
        text.add(a, &[], 3);
        let expected = r#"# HELP nodeferry_a A
# TYPE nodeferry_a gauge
nodeferry_a{job="x\\\"} 1\nforged",tenant="t"} 1.5
nodeferry_a 3
# HELP nodeferry_b_total B
# TYPE nodeferry_b_total counter
nodeferry_b_total 2
"#;
        assert_eq!(text.to_string(), expected);
    }
}
