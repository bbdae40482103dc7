//! The samples of one scrape, gathered in any order and handed to the encoder by family.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder};
use prometheus_client::metrics::MetricType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Family {
    /// After `nodeferry_`.
    name: &'static str,
    help: &'static str,
    is_counter: bool,
}

impl Family {
    pub(super) const fn counter(name: &'static str, help: &'static str) -> Self {
        Self {
            name,
            help,
            is_counter: true,
        }
    }

    pub(super) const fn gauge(name: &'static str, help: &'static str) -> Self {
        Self {
            name,
            help,
            is_counter: false,
        }
    }
}

/// Writes a sample under its family's own name, whatever its type, and a whole number without a point.
fn encode_value(encoder: &mut MetricEncoder<'_>, value: f64) -> fmt::Result {
    if value.fract() == 0.0 {
        encoder.encode_gauge(&(value as i64))
    } else {
        encoder.encode_gauge(&value)
    }
}

pub(super) type Labels<'a> = [(&'static str, &'a str)];
type Sample = (Vec<(&'static str, String)>, f64);

#[derive(Debug, Default)]
pub(super) struct Samples(BTreeMap<Family, Vec<Sample>>);

impl Samples {
    pub(super) fn add(&mut self, family: Family, labels: &Labels<'_>, value: f64) {
        let labels = labels
            .iter()
            .map(|&(name, value)| (name, value.to_owned()))
            .collect();
        self.0.entry(family).or_default().push((labels, value));
    }
}

impl Collector for Samples {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for (family, samples) in &self.0 {
            let kind = if family.is_counter {
                MetricType::Counter
            } else {
                MetricType::Gauge
            };
            let mut encoder = encoder.encode_descriptor(family.name, family.help, None, kind)?;
            for (labels, value) in samples {
                if labels.is_empty() {
                    encode_value(&mut encoder, *value)?;
                } else {
                    encode_value(&mut encoder.encode_family(labels)?, *value)?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use prometheus_client::encoding::text::encode;
    use prometheus_client::registry::Registry;

    use super::*;

    #[test]
    fn label_cannot_forge_a_sample_and_families_stay_together() {
        let mut samples = Samples::default();
        samples.add(
            Family::gauge("a", "A"),
            &[("job", "x\\\"} 1\nforged"), ("tenant", "t")],
            1.5,
        );
        samples.add(Family::counter("b_total", "B"), &[], 2.0);
        samples.add(Family::gauge("a", "A"), &[], 3.0);
        let mut registry = Registry::default();
        registry.register_collector(Box::new(samples));
        let mut text = String::new();
        encode(&mut text, &registry).unwrap();
        let lines: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
        assert_eq!(
            lines,
            [
                r#"a{job="x\\\"} 1\nforged",tenant="t"} 1.5"#,
                "a 3",
                "b_total 2"
            ]
        );
    }
}
