//! What ncu's rules found in a launch.

use prost::Message;

use super::fault::Fault;
use super::messages::{Rule, RuleItem, each, text};
use crate::{Advice, Release};

const WARNING: i32 = 2;
const OPTIMISATION: i32 = 4;
/// Earlier releases give their advice as warnings. Later ones warn only of missing metrics and the like.
const OPTIMISATIONS_SINCE: Release = Release::new(2023, 2, 0);
const LOCAL: i32 = 1;
const GLOBAL: i32 = 2;
const BODY: u32 = 3;

const MOST_FINDINGS: usize = 16;

/// By their estimates for the kernel's time. Those without one keep ncu's order, which starts with the overall verdict.
pub(super) fn findings(
    launch: &[u8],
    field: u32,
    release: Option<Release>,
) -> Result<Vec<Advice>, Fault> {
    let is_early = release.is_some_and(|it| it < OPTIMISATIONS_SINCE);
    let mut all = Vec::<Advice>::new();
    each(launch, field, |bytes| {
        let rule = Rule::decode(bytes)?;
        each(bytes, BODY, |body| {
            each(body, 1, |item| {
                if let Some(advice) = advice(&rule, RuleItem::decode(item)?, is_early) {
                    all.insert(
                        all.partition_point(|it| it.speedup_percent >= advice.speedup_percent),
                        advice,
                    );
                    all.truncate(MOST_FINDINGS);
                }
                Ok(())
            })
        })
    })?;
    Ok(all)
}

fn advice(rule: &Rule, item: RuleItem, is_early: bool) -> Option<Advice> {
    let message =
        (item.message).filter(|it| it.kind == OPTIMISATION || is_early && it.kind == WARNING)?;
    let words = without_links(&text(&message.text));
    // A rule fires on a counter that has no value too, and then quotes it as "nan".
    let mut plain = words.split(|c: char| !c.is_alphanumeric() && c != '_');
    if plain.any(|word| ["nan", "nanx", "inf", "infx"].contains(&word)) {
        return None;
    }
    let speedup = item.speedup.unwrap_or_default();
    let estimate = speedup.percent.filter(|it| (0.0..1e6).contains(it));
    if estimate.is_some_and(Advice::is_no_gain) {
        return None;
    }
    let short = |name: &[u8]| text(name.get(..100).unwrap_or(name));
    let of = |kind| Some((100.0 * estimate.filter(|_| speedup.kind == kind)?).round() / 100.0);
    let title = [&message.title, &rule.title]
        .into_iter()
        .find(|it| !it.is_empty());
    Some(Advice {
        rule: short(&rule.name),
        title: title.map(|it| short(it)),
        text: words.split_whitespace().collect::<Vec<_>>().join(" "),
        speedup_percent: of(GLOBAL),
        local_speedup_percent: of(LOCAL),
    })
}

/// Rules write links such as `@section:ID:TITLE@` and `@url:TITLE:ADDRESS@`.
fn without_links(text: &str) -> String {
    let text = &text[..text.floor_char_boundary(4 << 10)];
    let shown = |link: &str| match link.split_once(':')? {
        ("url", rest) => (rest.split_once(':')).map(|(title, url)| format!("{title} ({url})")),
        ("section" | "sass", rest) => Some(rest.split_once(':')?.1.to_owned()),
        ("source", rest) => Some(rest.rsplit_once(':')?.1.to_owned()),
        _ => None,
    };
    let (mut plain, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once('@') {
        let link = (after.split_once('@')).and_then(|(link, after)| Some((shown(link)?, after)));
        let (shown, after) = link.unwrap_or(("@".into(), after));
        plain.extend([before, &shown]);
        rest = after;
    }
    plain + rest
}

#[cfg(test)]
mod tests {
    use super::super::messages::{RuleMessage, Speedup};
    use super::*;

    #[test]
    fn links_become_their_words() {
        let text = "a@b: see @section:Launch:its shape@, @source:C:\\a.cu:7:line 7@ or @url:this:https://c/d@.";
        let plain = "a@b: see its shape, line 7 or this (https://c/d).";
        assert_eq!(without_links(text), plain);
    }

    #[test]
    fn a_warning_is_advice_only_from_an_early_release() {
        for is_early in [false, true] {
            let message = Some(RuleMessage {
                kind: WARNING,
                ..RuleMessage::default()
            });
            let item = RuleItem {
                message,
                speedup: None,
            };
            assert_eq!(advice(&Rule::default(), item, is_early).is_some(), is_early);
        }
    }

    #[test]
    fn advice_that_rests_on_no_value_or_promises_nothing_is_left_out() {
        for (text, percent, is_kept) in [
            ("Occupancy (nan%) is low.", None, false),
            ("It sleeps for 9 nanoseconds.", None, true),
            ("Coalesce.", Some(0.3), false),
            ("Coalesce.", Some(3.0), true),
        ] {
            let message = RuleMessage {
                text: text.into(),
                kind: OPTIMISATION,
                title: Vec::new(),
            };
            let kind = GLOBAL;
            let (message, speedup) = (Some(message), Some(Speedup { kind, percent }));
            let advice = advice(&Rule::default(), RuleItem { message, speedup }, false);
            assert_eq!(advice.is_some(), is_kept, "{text}");
        }
    }
}
