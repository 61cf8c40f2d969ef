//! The report as JSON.

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::json;

use super::summary::LogSummary;
use super::table::{Column, Table, Value};
use super::tables;
use crate::audit::Head;
use crate::text::printable;

impl Serialize for LogSummary {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let report = &self.report;
        let tables = tables::of(report);
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("first", &report.period.map(|(first, _)| first))?;
        map.serialize_entry("last", &report.period.map(|(_, last)| last))?;
        map.serialize_entry("totals", &report.totals)?;
        map.serialize_entry("dispositions", &report.dispositions)?;
        map.serialize_entry("retries", &report.totals.retries)?;
        map.serialize_entry("identity", &self.operator)?;
        map.serialize_entry("highlights", &self.highlights())?;
        let heads: Vec<_> = self.heads.iter().flatten().map(Head::to_string).collect();
        map.serialize_entry("head", &heads.first().filter(|_| heads.len() == 1))?;
        map.serialize_entry("heads", &heads)?;
        map.serialize_entry(
            "chain_error",
            &self.heads.as_ref().err().map(|error| printable(error)),
        )?;
        map.serialize_entry("caveats", &self.caveats)?;
        for table in &tables {
            map.serialize_entry(table.key, table)?;
        }
        let partial = tables.iter().filter(|table| table.is_partial).map(|table| table.key);
        map.serialize_entry("partial", &partial.collect::<Vec<_>>())?;
        let steps: Vec<_> = report.timeline.steps().collect();
        map.serialize_entry(
            "timeline",
            &json!({ "step_seconds": report.timeline.seconds, "steps": steps }),
        )?;
        if self.listing.is_complete {
            map.serialize_entry("requests", &self.listing)?;
        }
        map.end()
    }
}

impl Serialize for Table<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.rows().map(|values| Row(&self.columns, values)))
    }
}

struct Row<'a>(&'a [Column], Vec<Value<'a>>);

impl Serialize for Row<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|column| column.key).zip(&self.1))
    }
}
