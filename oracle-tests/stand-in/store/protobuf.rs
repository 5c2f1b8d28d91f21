//! The fields of Antigravity's protobuf messages that are publicly known.

use prost::Message;

pub const USER_INPUT: i32 = 14;
pub const PLANNER_RESPONSE: i32 = 15;
pub const DONE: i32 = 3;

#[derive(Message)]
pub struct TrajectoryMetadata {
    #[prost(message, repeated, tag = "1")]
    pub workspaces: Vec<Workspace>,
    #[prost(message, optional, tag = "2")]
    pub created: Option<Time>,
    #[prost(string, tag = "5")]
    pub parent_id: String,
    #[prost(string, tag = "6")]
    pub root_id: String,
    #[prost(string, repeated, tag = "7")]
    pub workspace_uris: Vec<String>,
    #[prost(string, tag = "18")]
    pub project_id: String,
}

#[derive(Message)]
pub struct Workspace {
    #[prost(string, tag = "1")]
    pub folder_uri: String,
}

#[derive(Message)]
pub struct Time {
    #[prost(int64, tag = "1")]
    pub seconds: i64,
    #[prost(int32, tag = "2")]
    pub nanoseconds: i32,
}

#[derive(Message)]
pub struct Step {
    #[prost(int32, tag = "1")]
    pub kind: i32,
    #[prost(int32, tag = "4")]
    pub status: i32,
    #[prost(message, optional, tag = "5")]
    pub metadata: Option<StepMetadata>,
    #[prost(message, optional, tag = "19")]
    pub input: Option<Input>,
    #[prost(message, optional, tag = "20")]
    pub response: Option<Response>,
}

#[derive(Message)]
pub struct StepMetadata {
    #[prost(message, optional, tag = "1")]
    pub created: Option<Time>,
}

#[derive(Message)]
pub struct Input {
    #[prost(string, tag = "2")]
    pub text: String,
}

#[derive(Message)]
pub struct Response {
    #[prost(string, tag = "1")]
    pub text: String,
}

impl From<jiff::Timestamp> for Time {
    fn from(time: jiff::Timestamp) -> Self {
        Self { seconds: time.as_second(), nanoseconds: time.subsec_nanosecond() }
    }
}
