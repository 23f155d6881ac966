//! Makes one summary of a session's members' summaries, and stores it beside them.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use futures::{StreamExt, stream};
use gpuprof_crds::{Artifact, Member};
use gpuprof_nsight::{Fold, MemberSummary};
use gpuprof_session::wire::FileKind;
use itertools::Itertools;

use super::contents::{in_memory, in_time, read_whole};
use super::reader::FileReader;

/// A member's summary comes from a tenant's pod, so a larger one is left out.
const MAX_SUMMARY_BYTES: usize = 8 << 20;
const PARALLEL_READS: usize = 4;
/// How many of the members' nodes are asked to store it.
const OFFERS: usize = 3;

/// On the last try, a member whose node does not answer is left out.
pub async fn store(
    reader: &Arc<FileReader>,
    namespace: &str,
    members: Vec<(Member, Option<Artifact>)>,
    is_last_try: bool,
) -> Result<Artifact> {
    let reads = stream::iter(members).map(|(member, file)| {
        let reader = Arc::clone(reader);
        async move { (member, read(&reader, file.as_ref()).await, file) }
    });
    let (mut reads, mut fold, mut places) =
        (reads.buffered(PARALLEL_READS), Fold::of_pods(), Vec::new());
    while let Some((member, read, file)) = reads.next().await {
        let bytes = match read {
            Err(_) if is_last_try => None,
            read => read?,
        };
        places.extend(file.filter(|_| bytes.is_some()));
        let described = MemberSummary {
            pod: member.pod,
            rank: member.rank,
            node: member.node,
            failure: member
                .cause
                .map(|it| format!("{}: {}", it.code, it.summary)),
            ..MemberSummary::default()
        };
        let summary = bytes.and_then(|it| serde_json::from_slice(&it).ok());
        fold.add(described, summary);
    }
    let name = FileKind::Summary.file_name();
    let bytes = bytes::Bytes::from(serde_json::to_vec_pretty(&fold.finish())?);

    let mut failure = anyhow!("no member's node has answered");
    let places = places
        .iter()
        .filter_map(|it| Some((it.node()?, it.folder())));
    for (node, folder) in places.unique().take(OFFERS).collect_vec() {
        let (mut file, contents) = in_memory(name, bytes.clone());
        file.location = Artifact::node_location(node, folder, name);
        let put = async {
            let agent = reader.agent(node).await?;
            agent.put(namespace, folder, &file, contents).await
        };
        match in_time(put).await {
            Ok(()) => return Ok(file),
            Err(error) => failure = error.context(format!("cannot store it on {node}")),
        }
    }
    Err(failure)
}

async fn read(reader: &FileReader, file: Option<&Artifact>) -> Result<Option<Vec<u8>>> {
    let Some(file) = file.filter(|it| it.bytes <= MAX_SUMMARY_BYTES as u64) else {
        return Ok(None);
    };
    let nodes = Vec::from_iter(file.node().map(str::to_owned));
    match reader.open(&nodes, file, 0).await? {
        Some(contents) => Ok(Some(read_whole(contents, MAX_SUMMARY_BYTES).await?)),
        None => Ok(None),
    }
}
