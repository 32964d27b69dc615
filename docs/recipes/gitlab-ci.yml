# Add to .gitlab-ci.yml, and change the lines marked CHANGE.
conformance:
  image: python:3.15
  timeout: 20m
  services:
    - name: $CI_REGISTRY_IMAGE:$CI_COMMIT_SHA # CHANGE: your server's image
      alias: translate
  variables:
    HARNESS: git+https://git.example.com/your-org/hibiki-harness.git@COMMIT # CHANGE
  script:
    - pip install "hibiki-harness @ $HARNESS"
    - >-
      hibiki-harness check translate:50053
      --proto protos/translation.proto
      --require schema.fixed-fields,ordering,pts,flush,end
      --wait 5m
      --out reports/conformance
  artifacts:
    when: always
    expose_as: conformance
    paths:
      - reports/conformance/summary.md
      - reports/conformance/report.html
      - reports/conformance/
    reports:
      junit: reports/conformance/junit.xml
