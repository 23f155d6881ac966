//! One kernel in full.

use std::fmt::Display;

use gpuprof_nsight::{Kernel, Summary};

use super::summary::heading;
use super::text::{lines, paragraphs};
use crate::detail;
use crate::figures::percent;
use crate::names::one_line;

pub fn of_kernel(summary: &Summary, kernel: &Kernel) -> String {
    let stalls = detail::stalls(kernel).into_iter();
    let stalls = stalls
        .map(|(reason, share, words)| (reason, format!("{:>6}   {words}", percent(Some(share)))));
    let findings = detail::findings(kernel).into_iter().map(|finding| {
        let gain = detail::gain(finding).map(|gain| format!(" ({gain})"));
        let (title, text) = (detail::title(finding), one_line(&finding.text));
        format!("  {title}{}:\n    {text}", gain.unwrap_or_default())
    });
    paragraphs([
        lines([one_line(&kernel.name)]) + &heading(&summary.environment),
        lines(pairs("", detail::facts(kernel))),
        titled(
            "Top stall reasons, of the warps' time:",
            pairs("  ", stalls.collect()),
        ),
        titled("Metrics:", pairs("  ", detail::metrics(kernel))),
        titled("ncu's findings, by estimated gain:", findings.collect()),
        lines(detail::lacks(kernel)),
    ])
}

fn pairs<T: Display>(indent: &str, pairs: Vec<(T, String)>) -> Vec<String> {
    let widths = pairs.iter().map(|it| it.0.to_string().chars().count());
    let width = widths.max().unwrap_or(0).min(200);
    let line = |(title, text)| format!("{indent}{title:width$}   {text}").trim_end().into();
    pairs.into_iter().map(line).collect()
}

fn titled(title: &str, rest: Vec<String>) -> String {
    match rest.is_empty() {
        true => String::new(),
        false => lines([title.into()]) + &lines(rest),
    }
}
