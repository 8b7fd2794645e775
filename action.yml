name: Set up softverbs
description: Puts the softverbs command on PATH, to run RDMA programs with no RDMA hardware
inputs:
  release:
    description: >-
      The tag of the release to install. Without one, the action's own source is built,
      and the result is cached.
    default: ""
  repository:
    description: The OWNER/NAME that has the release, by default the action's own
    default: ""
  token:
    description: A token that may read the release
    default: ${{ github.token }}
runs:
  using: composite
  steps:
    - if: inputs.release != ''
      shell: bash
      env:
        GH_TOKEN: ${{ inputs.token }}
        RELEASE: ${{ inputs.release }}
        REPOSITORY: ${{ inputs.repository || github.action_repository }}
      run: '"$GITHUB_ACTION_PATH/scripts/install-for-action" download "$REPOSITORY" "$RELEASE"'
    - if: inputs.release == ''
      id: source
      shell: bash
      run: '"$GITHUB_ACTION_PATH/scripts/install-for-action" key >>"$GITHUB_OUTPUT"'
    - if: inputs.release == ''
      id: cache
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/softverbs
        key: ${{ steps.source.outputs.key }}
    - if: inputs.release == '' && steps.cache.outputs.cache-hit != 'true'
      shell: bash
      run: '"$GITHUB_ACTION_PATH/scripts/install-for-action" build'
    # Saved now, since a job whose tests fail would otherwise save nothing.
    - if: inputs.release == '' && steps.cache.outputs.cache-hit != 'true'
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/softverbs
        key: ${{ steps.source.outputs.key }}
    - shell: bash
      run: echo "$RUNNER_TEMP/softverbs/bin" >>"$GITHUB_PATH"
