//! Finds the buckets, databases and queues that a copy would share with its original.

use gpuprof_diagnosis::{Code, Finding};
use heck::ToSnakeCase;
use serde::{Deserialize, Serialize};

use crate::rendezvous::{host, is_local};

/// Each is a word in the name of a setting. An experiment tracker counts, since it keeps runs and models.
const STORES: &str = "s3 gcs hdfs lakefs minio bucket sftp database db postgres postgresql mysql mariadb mssql \
    mongo mongodb cassandra clickhouse snowflake bigquery dynamodb elasticsearch opensearch neo4j milvus qdrant \
    weaviate pinecone redis valkey memcached queue broker amqp rabbitmq kafka nats pulsar mqtt sqs kinesis pubsub \
    servicebus wandb mlflow comet neptune clearml";
/// A URL of any other scheme is taken for a data service's, known or not.
const PLAIN_SCHEMES: &str = "http https ws wss tcp udp dns file sqlite unix ipc inproc env hf ngc git ssh docker \
    kubernetes spiffe ray";
/// The last word of a setting that leads to a data service.
const PLACES: &str = "url urls uri dsn host hosts hostname addr address endpoint endpoints server servers brokers \
    name queue topic subscription";
/// The last word of one that opens it.
const KEYS: &str = "pass key token secret";
/// The ends of the names of any data service's credentials, of cloud identities, and of settings that follow no rule. A
/// vault may hand out any credentials.
const SETTINGS: &str = "password passwd credentials connection_string access_key access_key_id aws_role_arn \
    aws_shared_credentials_file aws_container_credentials_full_uri azure_client_id azure_storage_key \
    azure_storage_account azure_storage_sas_token pghost pgpassword pg_host bootstrap_servers temporal_address \
    wandb_run_id mlflow_run_id hub_model_id vault_addr vault_config";
/// With this switch, Hugging Face's trainers overwrite the model that is named after their output folder.
const UPLOAD: &str = "push_to_hub";
const MOST_PLACES: usize = 10;

/// A word or a setting that leads to remote data.
#[derive(Debug, PartialEq)]
pub struct Lead {
    /// The scheme, or the setting's name. The value may be a Secret's.
    pub label: String,
    value: String,
}

/// For the runner, which alone sees what `envFrom`, the image, admission and mounted files give a copy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Guard {
    pub container: String,
    /// The variables that the overrides set, which are the user's choice.
    pub chosen: Vec<String>,
}

impl Guard {
    /// `variables` are a container's names and values, and `files` its paths and texts. The cause has only the names
    /// and paths, since any part of a value may be a Secret's.
    pub fn check(
        &self,
        variables: impl Iterator<Item = (String, String)>,
        files: impl Iterator<Item = (String, String)>,
    ) -> Result<(), Finding> {
        let variables = variables.filter(|(name, value)| {
            !self.chosen.contains(name) && !leads(&format!("{name}={value}")).is_empty()
        });
        let files = files.filter(|(path, text)| {
            // A Secret's key, such as `db-password`, names its file.
            let key = path.rsplit('/').next().unwrap_or_default();
            !leads(&format!("{key} = \n{text}")).is_empty()
        });
        let places = variables.chain(files).map(|(place, _)| place);
        match Vec::from_iter(places.take(MOST_PLACES)).join(", ") {
            places if places.is_empty() => Ok(()),
            places => Err(refusal(format!(
                "container {} has {places}",
                self.container
            ))),
        }
    }
}

/// `text` is a command line, a `NAME=value`, or a configuration file.
pub fn leads(text: &str) -> Vec<Lead> {
    let lines = text.lines().filter(|it| !it.trim_start().starts_with('#'));
    // A section's heading then reads as a key.
    let text = (lines.collect::<Vec<_>>().join(" ")).replace(']', ":");
    let text = text.replace(['"', '\''], "");
    let words = text.split(|c: char| c.is_whitespace() || ",;{}[()\\".contains(c));
    let words: Vec<&str> = words.filter(|it| !it.is_empty()).collect();
    let word = |index: usize| words.get(index).copied().unwrap_or_default();
    let lead = |index: usize| {
        let (name, value) = match word(index).split_once(['=', ':']) {
            Some((name, "")) => (name, word(index + 1)),
            Some(setting) => setting,
            None if ["=", ":"].contains(&word(index + 1)) => (word(index), word(index + 2)),
            None if word(index).starts_with("--") => (word(index), word(index + 1)),
            None => return None,
        };
        let label = match word(index).split_once("://") {
            Some((_, place)) if !is_remote(place) => return None,
            Some((start, _)) if is_stores_scheme(scheme(start)) => format!("{}://", scheme(start)),
            // With a slash it is a label, such as Kueue's queue-name.
            _ if !name.contains('/') && leads_out(name, value) => name.into(),
            _ => return None,
        };
        let value = value.into();
        Some(Lead { label, value })
    };
    (0..words.len()).filter_map(lead).collect()
}

/// `place` says where the copy has the lead.
pub fn refusal(place: String) -> Finding {
    Finding::from(Code::REMOTE_DATA).with_evidence(place)
}

/// Without a driver's name, as in `postgresql+asyncpg`.
fn scheme(start: &str) -> &str {
    let scheme = start.rsplit(['=', ':']).next().unwrap_or_default();
    scheme.split('+').next().unwrap_or_default()
}

fn is_stores_scheme(scheme: &str) -> bool {
    let is_word = !scheme.is_empty() && scheme.chars().all(|c| c.is_ascii_alphanumeric());
    is_word && !has(PLAIN_SCHEMES, &scheme.to_lowercase())
}

fn has(list: &str, word: &str) -> bool {
    list.split(' ').any(|it| it == word)
}

fn names_store(word: &str) -> bool {
    has(STORES, word)
}

fn leads_out(name: &str, value: &str) -> bool {
    let name = name.to_snake_case();
    let (start, last) = name.rsplit_once('_').unwrap_or(("", &name));
    let is_stores = |ends: &str| has(ends, last) && start.split('_').any(names_store);
    let is_known = |it: &str| name == it || name.ends_with(&format!("_{it}"));
    // The kubelet gives every pod these for each Service in its namespace.
    let is_link = name.ends_with("_service_host") || name.ends_with("_tcp_addr");
    // Many images say where their own program came from.
    let is_origin = name.ends_with("_download_url");
    let is_place =
        names_store(&name) || last == "bucket" || is_stores(PLACES) && !is_link && !is_origin;
    let value = &value.to_lowercase();
    let is_off = has("false none null", value);
    if is_known(UPLOAD) {
        return !is_off;
    }
    let is_set = !value.is_empty() && !value.starts_with("--") && value != "true" && !is_off;
    is_set && (is_stores(KEYS) || SETTINGS.split(' ').any(is_known) || is_place && is_remote(value))
}

fn is_remote(address: &str) -> bool {
    let place = address.split_once("://").map_or(address, |(_, rest)| rest);
    let place = host(place.rsplit('@').next().unwrap_or_default());
    address.parse::<f64>().is_err() && !is_local(place.split('/').next().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_and_credentials_are_found_in_commands_variables_and_files() {
        for (text, label) in [
            ("python train.py --out s3://team/run-1", "s3://"),
            ("trainer.dir='gs://team/run'", "gs://"),
            ("TARGET=postgresql+asyncpg://me:pw@db/main", "postgresql://"),
            ("--url jdbc:mysql://db:3306/main", "mysql://"),
            ("worker --redis-host \\\n  cache.prod", "--redis-host"),
            ("QUEUE_URL=https://sqs.example.com/1/jobs", "QUEUE_URL"),
            (
                "KAFKA_BOOTSTRAP_SERVERS=a:9092,b:9092",
                "KAFKA_BOOTSTRAP_SERVERS",
            ),
            ("CHECKPOINT_BUCKET=team", "CHECKPOINT_BUCKET"),
            ("MY_AWS_ACCESS_KEY_ID=AKIA", "MY_AWS_ACCESS_KEY_ID"),
            ("AWS_ROLE_ARN=arn:aws:iam::1:role/x", "AWS_ROLE_ARN"),
            (
                "GOOGLE_APPLICATION_CREDENTIALS=/keys/it",
                "GOOGLE_APPLICATION_CREDENTIALS",
            ),
            ("SINK=newstore://cluster/table", "newstore://"),
            ("NEWSTORE_PASSWORD=1234", "NEWSTORE_PASSWORD"),
            ("sink:\n  accessKey: x", "accessKey"),
            ("DB_PASSWORD=1234", "DB_PASSWORD"),
            ("DB_PASSWORD=/x@", "DB_PASSWORD"),
            (r#"{"bucketName":"team"}"#, "bucketName"),
            (
                "[default]\r\naws_secret_access_key = x",
                "aws_secret_access_key",
            ),
            ("WANDB_API_KEY=x", "WANDB_API_KEY"),
            ("MLFLOW_TRACKING_URI=http://runs", "MLFLOW_TRACKING_URI"),
            ("sft.py --push_to_hub --bf16", "--push_to_hub"),
            ("sft.py --push-to-hub", "--push-to-hub"),
            ("push_to_hub: true", "push_to_hub"),
            ("redis:\n  host: cache", "redis"),
            ("[database]\nuser = me", "database"),
        ] {
            let labels = Vec::from_iter(leads(text).into_iter().map(|it| it.label));
            assert_eq!(labels, [label], "{text}");
        }
    }

    #[test]
    fn a_guard_names_variables_and_files_but_no_value_and_nothing_that_was_chosen() {
        let guard = Guard {
            container: "side".into(),
            chosen: vec!["MINE".into()],
        };
        let check = |variables: &[(&str, &str)], files: &[(&str, &str)]| {
            let owned = |(place, text): &(&str, &str)| (place.to_string(), text.to_string());
            guard.check(variables.iter().map(owned), files.iter().map(owned))
        };
        let variables = [("MINE", "s3://a"), ("N", "1"), ("OUT", "s3://b")];
        let files = [("/keys/motto", "x"), ("/keys/db-password", "x")];
        assert_eq!(check(&variables[..2], &files[..1]), Ok(()));
        let cause = check(&variables, &files).unwrap_err();
        assert_eq!(cause.evidence, "container side has OUT, /keys/db-password");
    }

    #[test]
    fn what_stays_in_the_pod_or_only_sounds_like_a_store_is_not() {
        for text in [
            "vllm serve org/model --max-queue-size 8 --bucket 128 --db --host 0.0.0.0",
            "HF_TOKEN=hf_x HF_ENDPOINT=https://mirror SANDBOX_URL=https://x",
            "REDIS_URL=redis://:pw@localhost:6379/0 DB_HOST=127.0.0.1",
            "DATABASE_URL=sqlite:///tmp/a.db",
            "REDIS_SERVICE_HOST=10.0.0.1 REDIS_PORT=tcp://10.0.0.1:6379 REDIS_PORT_6379_TCP_ADDR=10.0.0.1",
            "REDIS_URL=",
            "WANDB_MODE=offline MLFLOW_TRACKING_URI=file:///runs --push_to_hub False",
            "REDIS_DOWNLOAD_URL=http://download.redis.io/redis.tar.gz",
            "ISTIO_META_OWNER=kubernetes://apis/apps/v1 --init tcp://a:1 f'{scheme}://{host}'",
            "jupyter lab --ServerApp.password='' --ip 0.0.0.0",
            "AZ=east kueue.x-k8s.io/queue-name=team temporal: causal",
            "bucket_cap_mb: 25\nredis: false\n# out: s3://example\nthe queue is long",
        ] {
            assert_eq!(leads(text), [], "{text}");
        }
    }
}
