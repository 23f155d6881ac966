//! Looks for something that any of several places may have.

use anyhow::Result;
use futures::{Stream, StreamExt};

/// None if the place is known to lack it.
pub type Answer<T> = Result<Option<T>>;

/// Takes no further answer once one has it.
pub async fn first_found<T>(answers: impl Stream<Item = Answer<T>>) -> Answer<T> {
    let (mut answers, mut so_far) = (std::pin::pin!(answers), Ok(()));
    while let Some(answer) = answers.next().await {
        match answer {
            Ok(Some(found)) => return Ok(Some(found)),
            // A place that fails does not end the search, but it can no longer prove that the thing is gone.
            other => so_far = so_far.and(other.map(drop)),
        }
    }
    so_far.map(|()| None)
}

#[cfg(test)]
mod tests {
    use anyhow::bail;
    use futures::{FutureExt, stream};

    use super::*;

    #[test]
    fn a_thing_is_gone_only_if_every_place_says_so() {
        for (places, expected, unasked) in [
            ("has fails", Ok(Some(0)), 1),
            ("lacks has has", Ok(Some(1)), 1),
            ("fails has", Ok(Some(1)), 0),
            ("lacks lacks", Ok(None), 0),
            ("", Ok(None), 0),
            ("fails lacks", Err("0"), 0),
            ("lacks fails", Err("1"), 0),
            ("fails fails", Err("0"), 0),
        ] {
            let mut answers = places
                .split_whitespace()
                .enumerate()
                .map(|(at, it)| match it {
                    "has" => Ok(Some(at)),
                    "lacks" => Ok(None),
                    _ => bail!("{at}"),
                });
            let found = first_found(stream::iter(&mut answers)).now_or_never();
            assert_eq!(
                (found.unwrap().map_err(|it| it.to_string()), answers.count()),
                (expected.map_err(String::from), unasked),
                "{places}"
            );
        }
    }
}
