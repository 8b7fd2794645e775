cmake_minimum_required(VERSION 3.20...4.0)
project(example C)
enable_testing()

add_executable(opens opens.c)
target_link_libraries(opens ibverbs)

add_test(NAME clean COMMAND opens)
add_test(NAME leaks COMMAND opens and-leaks)
add_test(NAME expects COMMAND opens and-leaks)
add_test(NAME expects_in_vain COMMAND opens)
set_tests_properties(expects expects_in_vain PROPERTIES ENVIRONMENT SOFTVERBS_EXPECT=leak:ctx)

add_test(NAME matches COMMAND opens)
add_test(NAME matches_and_leaks COMMAND opens and-leaks)
add_test(NAME matches_in_vain COMMAND opens)
set_tests_properties(matches_in_vain PROPERTIES ENVIRONMENT SOFTVERBS_EXPECT=leak:ctx)
set_tests_properties(matches matches_and_leaks matches_in_vain PROPERTIES
    PASS_REGULAR_EXPRESSION ".*" FAIL_REGULAR_EXPRESSION "softverbs: .*(fails the run|the run fails)")
