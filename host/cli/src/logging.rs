//! Shows the engine's and the plugins' `tracing` events: as notes, or for a server as lines of JSON.

use std::fmt::{self, Write};
use std::io::Write as _;
use std::time::SystemTime;

use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

use crate::output;

pub(crate) fn start(verbose: bool, as_json: bool) {
    let level = if verbose { Level::DEBUG } else { Level::INFO };
    // Libraries stay silent even when verbose: some of them log requests, with their credentials.
    let ours = Targets::new()
        .with_target("nodeferry", level)
        .with_target("plugin", level);
    let form = if as_json {
        JsonLines.boxed()
    } else {
        Notes.boxed()
    };
    // It fails only if there is a subscriber already.
    let _ = tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(ours).with(form),
    );
}

struct Notes;

impl<S: Subscriber> Layer<S> for Notes {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut text = Text::default();
        event.record(&mut text);
        let label = match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            Level::INFO => "",
            _ => "debug: ",
        };
        output::note(format_args!("{label}{}{}", text.message, text.fields));
    }
}

#[derive(Default)]
struct Text {
    message: String,
    fields: String,
}

impl Visit for Text {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        // Writing to a string cannot fail.
        let _ = match field.name() {
            "message" => write!(self.message, "{value:?}"),
            name => write!(self.fields, " {name}={value:?}"),
        };
    }
}

/// One flat object a line, with the fields of the spans around the event, such as its tenant.
struct JsonLines;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for JsonLines {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut line = Fields::default();
        line.set(
            "time",
            humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
        );
        line.set("level", event.metadata().level().as_str());
        line.set("message", "");
        for span in context
            .event_scope(event)
            .into_iter()
            .flat_map(|scope| scope.from_root())
        {
            line.0.extend(
                span.extensions()
                    .get::<Fields>()
                    .into_iter()
                    .flat_map(|fields| fields.0.clone()),
            );
        }
        event.record(&mut line);
        let line = output::printable_json(&Value::Object(line.0).to_string()) + "\n";
        // With stderr gone, there is nowhere left to complain.
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}

#[derive(Default)]
struct Fields(Map<String, Value>);

impl Fields {
    fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.0.insert(name.to_owned(), value.into());
    }
}

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field.name(), value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.set(field.name(), format!("{value:?}"));
    }
}
